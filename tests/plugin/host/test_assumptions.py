"""What `hf_quant.host` assumes of Transformers and Accelerate, one assumption to a test.

These run on float models, so a failure points at the library and not at hf_quant.
"""

import inspect
from pathlib import Path

import pytest
import torch
import transformers
from transformers import PreTrainedModel, initialization
from transformers.quantizers import HfQuantizer, auto

from hf_quant import HfQuantConfig, host
from hf_quant.host.patches import ATTENTION_PATCHES, CONFIG_PATCHES, MODEL_PATCHES, require
from hf_quant.host.saving import _commit
from hf_quant.quantizer import HfQuantQuantizer
from support.tiny import load, logits, saved, tiny_model

MODEL, CORE = "transformers:PreTrainedModel", "transformers.core_model_loading"
# Each function that is called or replaced, with the arguments that must come first.
SIGNATURES = {
    f"{MODEL}._adjust_missing_and_unexpected_keys": "self loading_info",
    f"{MODEL}._from_config": "config",
    f"{MODEL}._get_dtype_plan": "self dtype",
    f"{MODEL}._get_resized_embeddings": "self old_embeddings new_num_tokens pad_to_multiple_of",
    f"{MODEL}._get_resized_lm_head": "self old_lm_head new_num_tokens",
    f"{MODEL}._load_from_state_dict": "self state_dict prefix",
    f"{MODEL}._upload_modified_files": "self working_dir repo_id files_timestamps",
    f"{MODEL}.barrier_after_gathered_checkpoint_save": "self distributed_config",
    f"{MODEL}.get_expanded_tied_weights_keys": "self",
    f"{MODEL}.num_parameters": "self only_trainable exclude_embeddings",
    f"{MODEL}.save_pretrained": "self save_directory",
    f"{MODEL}.should_save_on_this_rank": "self is_main_process",
    f"{CORE}:WeightConverter.add_tensor": "self target_key source_key source_pattern",
    f"{CORE}:WeightConverter.convert": "self layer_name model config",
    f"{CORE}:WeightRenaming.reverse_transform": "self",
    f"{CORE}:rename_source_key": (
        "source_key weight_renamings weight_converters base_model_prefix meta_state_dict"
    ),
    f"{CORE}:revert_weight_conversion": "model state_dict",
    "transformers:AttentionInterface.get_interface": "self attn_implementation default",
    "transformers.cache_utils:DynamicLayer.lazy_initialization": "self key_states value_states",
    "transformers.cache_utils:DynamicLayer.crop": "self tokens_to_remove",
    "transformers.cache_utils:DynamicLayer.reorder_cache": "self beam_idx",
    "transformers.cache_utils:DynamicLayer.update": "self key_states value_states",
    "transformers.models.gemma2.modeling_gemma2:Gemma2RMSNorm._norm": "self x",
    "transformers.conversion_mapping:get_model_conversion_mapping": "model key_mapping",
    "transformers.dynamic_module_utils:custom_object_save": "obj folder config",
    "transformers.integrations.accelerate:get_device": "device_map param_name",
    "transformers.integrations.accelerate:offload_weight": (
        "weight weight_name offload_folder offload_index"
    ),
    "transformers.integrations.moe:_default_apply_gate": "self",
    "transformers.models.rwkv.modeling_rwkv:RwkvModel._rescale_layers": "self",
}
# Each attribute that hf_quant sets or reads with a default, and a package that must mention it.
MENTIONS = {
    "_apply_gate": "integrations/moe.py",
    "_hf_peft_config_loaded": "modeling_utils.py",
    "_hf_quantized_needs_local_tp": "distributed",
    "_is_quantized": "quantizers/base.py",
    "hf_quantizer.get_state_dict_and_metadata": "modeling_utils.py",
    "layers_are_rescaled": "models/rwkv/modeling_rwkv.py",
    "pp_size": "distributed",
    "fsdp_size": "distributed",
    "quantization_method": "quantizers/base.py",
}
OWN = "attach origin _load _start_load _stored_settings _has_task_head _follow_cache_setting"
HOOKS = [
    name
    for name in vars(HfQuantQuantizer)
    if not name.startswith(("__", "_abc")) and name not in OWN.split()
]


def parameters(function):
    return list(inspect.signature(function).parameters)


@pytest.mark.parametrize("target", SIGNATURES)
def test_a_function_takes_these_arguments(target):
    expected = SIGNATURES[target].split()
    assert parameters(require(target))[: len(expected)] == expected


@pytest.mark.parametrize(
    "target",
    [
        *CONFIG_PATCHES.reasons,
        *MODEL_PATCHES.reasons,
        *ATTENTION_PATCHES.reasons,
        f"{MODEL}._auto_class",
        f"{MODEL}._keys_to_ignore_on_save",
        f"{MODEL}._tied_weights_keys",
    ],
)
def test_a_name_exists(target):
    owner, _, name = target.replace(":", ".").rpartition(".")
    assert hasattr(require(owner), name)


@pytest.mark.parametrize("name", MENTIONS)
def test_an_attribute_is_still_in_use(name):
    place = Path(transformers.__file__).parent / MENTIONS[name]
    files = place.rglob("*.py") if place.is_dir() else [place]
    assert any(name in each.read_text(encoding="utf-8") for each in files)


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_overrides_one_of_the_base_class(name):
    assert hasattr(HfQuantizer, name)


@pytest.mark.parametrize(
    "name", ["is_main_process", "state_dict", "push_to_hub", "variant", "save_original_format"]
)
def test_save_pretrained_takes_an_argument(name):
    assert name in parameters(PreTrainedModel.save_pretrained)


def test_our_upload_takes_every_option_of_theirs():
    assert set(parameters(PreTrainedModel._upload_modified_files)[4:]) <= set(parameters(_commit))


def test_loading_attributes_reach_a_saved_config():
    saved_config = HfQuantConfig().to_dict()
    with pytest.warns(UserWarning):
        merged = auto.AutoHfQuantizer.merge_quantization_configs(
            HfQuantConfig.from_dict(saved_config), HfQuantConfig(backend="torch")
        )
    assert merged.backend == "torch"


def test_the_loader_marks_the_parameters_that_it_fills(llama):
    assert host.was_loaded(load(llama).model.norm.weight)
    assert not host.was_loaded(torch.nn.Parameter(torch.ones(1)))


def test_initialisers_skip_a_marked_tensor():
    tensor = torch.zeros(3)
    host.mark_initialized(tensor)
    initialization.ones_(tensor)
    assert not tensor.any()


def test_the_loader_records_its_conversions(mixtral):
    assert vars(load(mixtral))["_weight_conversions"]


def test_save_original_format_turns_the_conversions_off(mixtral, tmp_path):
    file = saved(load(mixtral), tmp_path, save_original_format=False) / "model.safetensors"
    assert b"experts.gate_up_proj" in file.read_bytes()


def test_ties_are_declared():
    ties = host.declared_ties(tiny_model(tie_word_embeddings=True))
    assert ties == {"lm_head.weight": "model.embed_tokens.weight"}


def test_a_model_says_which_keys_it_excuses():
    model = tiny_model()
    model._keys_to_ignore_on_load_unexpected, model._keys_to_ignore_on_load_missing = {"a$"}, {"b$"}
    assert [host.is_unused_key(model, key) for key in "ab"] == [True, False]
    assert [host.is_optional_key(model, key) for key in "ab"] == [False, True]


def test_a_model_says_what_it_keeps_in_float32():
    model = tiny_model("t5", transformers.AutoModelForSeq2SeqLM)
    kept = [host.is_kept_in_float32(model, f"x.{name}.weight", torch.half) for name in ("wo", "q")]
    assert kept == [True, False]


def test_experts_have_the_interface_and_the_default_gate():
    experts = tiny_model("mixtral").model.layers[0].mlp.experts
    assert host.uses_experts_interface(experts) and host.has_default_gate(experts)


def test_sdpa_takes_only_arguments_that_our_attention_knows():
    function = host.attention_tables()[1]["sdpa"]
    assert host.is_sdpa_attention(function) and host.is_torch_sdpa_unpatched()
    expected = (
        "module query key value attention_mask dropout scaling is_causal position_bias kwargs"
    )
    assert parameters(function) == expected.split()


def test_a_config_names_the_functions_that_are_looked_up(monkeypatch):
    model, seen = tiny_model("mixtral", num_hidden_layers=1), []
    kinds = [
        (host.ATTENTION_SETTING, host.attention_tables(), "sdpa"),
        (host.EXPERTS_SETTING, host.experts_tables(), "batched_mm"),
    ]
    for setting, (first, second), name in kinds:

        def spy(*args, function=second[name], name=name, **kwargs):
            seen.append(name)
            return function(*args, **kwargs)

        setattr(model.config, setting, name)
        monkeypatch.setitem(first, name, spy)
    logits(model)
    assert seen == ["sdpa", "batched_mm"]
    assert host.uses_attention_interface(model.model.layers[0].self_attn)


def test_inner_outputs_are_recorded_by_hooks_that_stay():
    model, watched = tiny_model(), []
    model.model.norm.register_forward_hook(lambda *_: watched.append(host.is_watched()))
    for wanted in (False, True, False):
        logits(model, output_hidden_states=wanted)
    assert watched == [False, True, False]
    layer = model.model.layers[0]
    assert host.hook_tables(layer)[1] and not host.has_hooks(layer)


def test_a_module_keeps_its_hooks_and_overrides_under_these_names():
    module = torch.nn.Linear(2, 2)
    handles = [module.register_forward_pre_hook(print), module.register_forward_hook(print)]
    assert [list(vars(module)[name]) for name in host.HOOK_TABLES] == [
        [each.id] for each in handles
    ]
    for handle in handles:
        host.remove_hook(module, handle.id)
    assert not host.has_hooks(module)
    module.compile(backend="eager")
    assert [name in vars(module) for name in host.CALL_OVERRIDES] == [False, True]


def test_a_module_keeps_its_parts_in_these_dicts():
    norm = torch.nn.BatchNorm1d(2)
    assert host.submodule_table(torch.nn.ModuleList([norm, norm])) == {"0": norm, "1": norm}
    for name in ("weight", "running_mean"):
        assert host.tensor_table(norm, name)[name] is getattr(norm, name)


def test_a_dynamic_cache_layer_has_only_this_state():
    """A growing layer keeps it up to date in place of Transformers' `update`."""
    config = tiny_model("gemma2", sliding_window=4).config
    sliding, full = transformers.DynamicCache(config=config).layers
    for layer in (sliding, full):
        layer.update(torch.ones(1, 1, 6, 2), torch.ones(1, 1, 6, 2))
    assert vars(full).keys() - {"dtype"} == {"keys", "values", "is_initialized", "device"}
    more = {"sliding_window", "cumulative_length", "record_past", "_sliding_window_tensor"}
    assert vars(sliding).keys() - vars(full).keys() == more
    assert (sliding.keys.shape[2], sliding.cumulative_length) == (3, 6)


@pytest.fixture(scope="module")
def offloaded(llama):
    return load(llama, device_map={"model": "cpu", "lm_head": "disk"})


def test_accelerate_marks_an_offloaded_module(offloaded):
    assert host.is_offloaded_module(offloaded.lm_head)
    assert not host.is_offloaded_module(offloaded.model.norm)


def test_accelerate_keeps_the_old_forward(offloaded):
    assert host.innermost_forward(offloaded.lm_head) == "_old_forward"


def test_accelerate_names_the_execution_device(offloaded):
    assert torch.device(offloaded.lm_head._hf_hook.execution_device).type == "cpu"


def test_accelerate_names_the_file_of_an_offloaded_weight(offloaded, llama):
    assert host.offload_files(offloaded) == {str(llama / "model.safetensors")}
