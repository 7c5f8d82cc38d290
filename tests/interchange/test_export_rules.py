"""What is settled before quantizing: `export_to`, and the layers that `portable` keeps together.

scripts/check-vllm tests the rules themselves against vLLM.
"""

import re
import warnings

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from hf_quant import HfQuantConfig, export
from hf_quant.plan import make_plan, warn_of_surprises
from hf_quant.plan.budget import Budget
from hf_quant.plan.export.fused import fused_sets
from hf_quant_cli import main
from support.converted import read_checkpoint
from support.tiny import load, packed_entries, quantized, same_tensors, saved, tiny_model
from support.tiny_configs import tiny_config

FOR_SERVERS = {"export_to": "compressed-tensors"}
W8A8 = {"weights": "int8", "activations": "int8"}
DATA = [{"input_ids": torch.randint(10, 100, (8, 32), generator=torch.Generator().manual_seed(0))}]


def planned(model_type="llama", auto=AutoModelForCausalLM, sizes=None, **settings):
    """The plan for a model without weights, and its warnings."""
    with torch.device("meta"):
        model = auto.from_config(tiny_config(model_type, **(sizes or {})))
    config = HfQuantConfig(**settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = make_plan(model, config)
        warn_of_surprises(plan, config)
    return plan, " ".join(str(each.message) for each in caught)


def format_of(plan, ending):
    return next(each.format for name, each in plan.layouts.items() if name.endswith(ending))


def test_export_to_is_checked_implies_portable_and_is_not_saved():
    config = HfQuantConfig(export_to=" Compressed-Tensors ")
    assert config.portable and config.checked_copy() == config != HfQuantConfig(portable=True)
    assert "export_to" not in config.to_dict()
    with pytest.raises(ValueError, match="export_to: 'gguf'"):
        HfQuantConfig(export_to="gguf")
    with pytest.raises(ValueError, match="needs a Transformers model, not Sequential"):
        make_plan(nn.Sequential(nn.Linear(64, 64)), config)


@pytest.mark.parametrize(("width", "group_size"), [(192, 64), (96, 32), (100, -1)])
def test_open_settings_are_fitted_and_given_ones_kept(width, group_size):
    sizes = {"intermediate_size": width}
    plan, _ = planned(sizes=sizes, **FOR_SERVERS, lm_head="int4")
    assert all(each.format.symmetric for each in plan.layouts.values())
    assert format_of(plan, "down_proj.weight").group_size == group_size
    assert format_of(plan, "up_proj.weight").group_size == 64
    plan, _ = planned(**FOR_SERVERS, symmetric=False, group_size=128)
    down = format_of(plan, "down_proj.weight")
    assert (down.symmetric, down.group_size) == (False, 128)


def test_modules_that_vllm_keeps_float_stay_float():
    plan, notes = planned("mistral3", AutoModelForImageTextToText, **FOR_SERVERS)
    assert "vLLM" in plan.reasons["model.multi_modal_projector.patch_merger.merging_layer.weight"]
    assert "vLLM" not in notes


def test_the_language_model_within_a_family_has_its_say():
    def notes(inner):
        sizes = {"text_config": tiny_config(inner), "tie_word_embeddings": False}
        return planned("llava", AutoModelForImageTextToText, sizes, **FOR_SERVERS, **skipped)[1]

    skipped = {"modules_to_not_convert": "language_model.layers.1"}
    assert "vLLM" not in notes("qwen2") and "vLLM is not known" in notes("olmo2")
    with pytest.raises(ValueError, match=r"vLLM will not.*language_model"):
        notes("gemma")


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"weights": "fp6_e3m2"}, "q_proj.*no fp6_e3m2"),
        ("llama", {"group_size": 64, "sizes": {"intermediate_size": 100}}, "100 inputs"),
        ("llama", {"overrides": {"v_proj": "int8"}}, "vLLM will not.*q_proj, k_proj, v_proj"),
        ("llama", {"modules_to_not_convert": "up_proj"}, "vLLM will not.*gate_proj, up_proj"),
        ("gemma", {"embeddings": "int8"}, "tied"),
        ("mistral", {"embeddings": "int8"}, "vLLM will not.*leave out embeddings"),
        ("mixtral", {"activations": "int8"}, "vLLM will not.*experts take int8 activations only"),
        ("mixtral", {"weights": "int8", "symmetric": False}, "vLLM will not.*symmetric=True"),
        ("granitemoehybrid", {"target_bits": 6}, "vLLM will not.*mamba.*otherwise float"),
        ("gpt_oss", {}, "only as floats"),
        ("gpt2", {}, "Conv1D"),
    ],
)
def test_export_to_raises_from_the_plan(model_type, settings, message):
    with pytest.raises(ValueError, match=message):
        planned(model_type, **FOR_SERVERS, **settings)


@pytest.mark.parametrize(
    ("model_type", "settings", "note"),
    [
        ("llama", {}, None),
        ("mixtral", {}, None),
        ("llama", W8A8, None),
        ("llama", {"weights": "int3"}, "SGLang will not load.*4 or 8 bits"),
        ("llama", {"group_size": 16}, "SGLang will not load.*32, 64, 128 or -1"),
        ("llama", {"activations": "int8"}, "SGLang will not load.*int8 activations"),
        ("llama", {"sizes": {"hidden_size": 192}}, "SGLang will not load.*multiples of 128"),
        ("mixtral", W8A8, "SGLang will not load.*no int8 activations"),
        ("mixtral", {"overrides": {"self_attn": W8A8}}, "SGLang will not load.*no W8A8 layer"),
        ("mixtral", {"overrides": {"experts": "nvfp4"}}, "Transformers will not load.*NVFP4"),
        ("xglm", {}, "vLLM is not known to load a quantized XGLMForCausalLM"),
    ],
)
def test_what_only_some_loaders_take_is_said_by_name(model_type, settings, note):
    notes = planned(model_type, **FOR_SERVERS, **settings)[1]
    assert re.search(note, notes) if note else not notes


def test_portable_warns_of_a_split_and_keeps_it():
    plan, notes = planned(portable=True, overrides={"v_proj": "int8"})
    assert "vLLM and SGLang will not load" in notes
    assert [format_of(plan, f"{each}_proj.weight").weights for each in "qv"] == ["int4", "int8"]
    assert not planned(overrides={"v_proj": "int8"})[1]
    assert not planned(portable=True, overrides={"v_proj": {"group_size": 32}})[1]


def test_export_to_checks_the_weights_that_are_packed_already():
    """A merged adapter leaves such a model."""
    settings = {"method": "nearest", "symmetric": True, "portable": True}
    model = tiny_model(num_hidden_layers=1, tie_word_embeddings=True)
    partly = quantized(model, **settings, modules_to_not_convert="mlp")
    again, whole = (quantized(each, **settings, **FOR_SERVERS) for each in (partly, model))
    assert same_tensors(again.state_dict(), whole.state_dict())
    tied = quantized(model, **settings, modules_to_not_convert="mlp", embeddings="int8")
    with pytest.raises(ValueError, match="it is tied"):
        quantized(tied, **FOR_SERVERS)


def test_a_layer_that_is_fused_with_a_float_one_stays_float():
    plan, _ = planned()
    plan.model._keep_in_fp32_modules_strict = ["v_proj"]
    reasons = make_plan(plan.model, HfQuantConfig(portable=True)).reasons
    assert "fuse it" in reasons["model.layers.0.self_attn.q_proj.weight"]


@pytest.mark.parametrize(("bits", "widths"), [(6, {4, 8}), (3.5, {2, 3, 4, 5, 6, 8})])
def test_target_bits_chooses_among_served_formats(bits, widths):
    settings = {"portable": True, "target_bits": bits, "overrides": {"layers.1.*.v_proj": "int8"}}
    plan, notes = planned(sizes={"intermediate_size": 576}, **settings)
    options = Budget(plan, HfQuantConfig(**settings)).options
    formats = [each.layout.format for each in options["model.layers.0.mlp.down_proj.weight"]]
    assert {each.element.bits for each in formats} == widths
    assert {each.group_size for each in formats} == {32, 64, -1}
    follower = "model.layers.1.self_attn.q_proj.weight"
    assert follower not in options and plan.layouts[follower].format.weights == "int8"
    assert not notes


def test_target_bits_takes_other_widths_where_int8_is_not_served():
    settings = {"portable": True, "target_bits": 7.2, "symmetric": False}
    options = Budget(planned("mixtral", **settings)[0], HfQuantConfig(**settings)).options
    assert max(each.width for each in options["model.layers.0.mlp.experts.down_proj"]) == 6


def test_target_bits_gives_fused_layers_one_format(tmp_path):
    model = quantized(
        tiny_model("mixtral"), target_bits=5.5, portable=True, method="nearest", dataset=DATA
    )
    entries = packed_entries(model)
    sets = fused_sets(make_plan(model, HfQuantConfig()).sites)
    widths = {name: each.format.split()[0] for name, each in entries.items()}
    assert set(widths.values()) == {"int4", "int8"}
    assert all(widths[name] == widths[sets[name][0]] for name in widths)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        export(model, tmp_path)
    assert not any("vLLM" in str(each.message) for each in caught)


@pytest.mark.filterwarnings("error:hf_quant")
def test_the_load_and_the_command_check_before_reading_weights(tmp_path, capsys):
    source = saved(tiny_model(), tmp_path / "float")
    export(load(source, HfQuantConfig(**FOR_SERVERS, method="nearest")), tmp_path / "out")
    (group,) = read_checkpoint(tmp_path / "out")[0]["quantization_config"]["config_groups"].values()
    assert group["targets"] == ["Linear"] and group["weights"]["symmetric"]

    (source / "model.safetensors").unlink()
    command = ["quantize", str(source), str(tmp_path / "no"), "--export-to", "compressed-tensors"]
    for flags in ([], ["--dry-run"]):
        assert main([*command, "--overrides", "v_proj=int8", *flags])
        assert "vLLM will not load" in capsys.readouterr().err
