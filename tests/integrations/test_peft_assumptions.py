"""What the PEFT integration assumes of PEFT's private names, one assumption to a test."""

import inspect
from pathlib import Path

import peft
import pytest

from hf_quant.host.patches import PEFT_PATCHES, require

TUNER, LAYER = "peft.tuners.tuners_utils:BaseTuner", "peft.tuners.tuners_utils:BaseTunerLayer"
# Each function that is wrapped or called, with the arguments that must come first.
SIGNATURES = {
    f"{TUNER}._inject_parameters": "self peft_config model",
    f"{TUNER}._unload_and_optionally_merge": "self merge progressbar safe_merge adapter_names",
    f"{TUNER}.merge_adapter": "self adapter_names",
    f"{LAYER}._get_available_adapters": "self",
    "peft.tuners.lora:LoraModel._create_and_replace": (
        "self lora_config adapter_name target target_name parent current_key parameter_name"
    ),
    "peft.tuners.lora:ParamWrapper._check_forward_args": "self x",
    "peft.tuners.mixed:MixedModel._unload_and_optionally_merge": (
        "self merge progressbar safe_merge adapter_names"
    ),
    **{
        f"peft:{name}Model._create_and_replace": f"self {config} adapter_name target"
        for name, config in (
            ("Glora", "peft_config"),
            ("LNTuning", "peft_config"),
            ("Paca", "paca_config"),
        )
    },
    f"{TUNER}.inject_adapter": "self model adapter_name",
    f"{TUNER}.unmerge_adapter": "self",
    "peft.tuners.lora.loraga:estimate_gradients": "model lora_config",
    "peft.tuners.lora.loraga:get_target_modules": "model config",
    "peft.tuners.xlora.classifier:XLoraClassifier.__init__": "self model",
    "peft:PeftMixedModel.get_nb_trainable_parameters": "self",
    "peft:PeftModel.get_nb_trainable_parameters": "self",
    "peft:PeftModel._setup_prompt_encoder": "self",
    "peft:ShadowModel._init_shadow_backbone": "self",
    "peft.utils.save_and_load:_find_mismatched_keys": "model peft_model_state_dict",
    "transformers:PreTrainedModel._load_pretrained_model": "model state_dict checkpoint_files",
    "peft.utils:ModulesToSaveWrapper.update": "self adapter_name tied_module",
    "peft.utils.other:prepare_model_for_kbit_training": "model",
    "peft.utils.save_and_load:get_embedding_layer_name": "model layer",
    "peft.utils.transformers_weight_conversion:convert_peft_config_for_transformers": (
        "peft_config model"
    ),
}


@pytest.fixture(scope="module")
def source():
    files = Path(peft.__file__).parent.rglob("*.py")
    return "\n".join(each.read_text(encoding="utf-8") for each in files)


@pytest.mark.parametrize("target", SIGNATURES)
def test_a_function_takes_these_arguments(target):
    expected = SIGNATURES[target].split()
    assert list(inspect.signature(require(target)).parameters)[: len(expected)] == expected


def test_a_layers_weight_is_a_property():
    assert isinstance(require(f"{LAYER}.weight"), property)


def test_every_patched_name_is_tested_here():
    assert PEFT_PATCHES.reasons.keys() <= {*SIGNATURES, f"{LAYER}.weight"}


@pytest.mark.parametrize("name", ["_did_swap_in_out_features", '"ParamWrapper"'])
def test_a_name_is_still_in_use(name, source):
    assert name in source


def test_hqq_quantized_is_read_only_when_a_model_is_prepared(source):
    prepare = inspect.getsource(peft.prepare_model_for_kbit_training)
    assert source.count('"hqq_quantized"') == prepare.count('"hqq_quantized"') == 1
