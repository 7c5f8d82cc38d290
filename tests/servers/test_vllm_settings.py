"""Formats and settings, on families that take each of vLLM's paths.

vLLM runs Llama and Phi-3 through Transformers' classes, and Qwen3 and Mixtral through its own.
"""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_quant import HfQuantConfig
from support.served_models import served_model
from support.tiny import packed_entries, quantized
from support.vllm_verdict import assert_served, assert_warned_and_not_served

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = [{"input_ids": torch.randint(10, 100, (8, 48), generator=torch.Generator().manual_seed(0))}]
W8A8 = {"weights": "int8", "activations": "int8"}
ODD = {"hidden_size": 192, "intermediate_size": 96, "num_attention_heads": 6}
ODD_HEADS = ODD | {"num_key_value_heads": 2}
RAGGED = {"intermediate_size": 100}
WHOLE_WORDS = {"vocab_size": 256}


def portable(name, sizes=None, **settings):
    untied = "lm_head" in settings or "embeddings" in settings
    model = served_model(name, untied, **(sizes or {}))
    return quantized(model, **{"portable": True, "method": "nearest"} | settings)


@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3", "mixtral", "granitemoe"])
@pytest.mark.parametrize(
    "settings",
    [
        *({"weights": f"int{bits}"} for bits in (2, 3, 4, 5, 6, 8)),
        {"weights": "int3", "symmetric": True, "method": "search"},
        {"weights": "int8", "group_size": 32},
        {"group_size": -1},
        {"group_size": 16},
        {"group_size": 128},  # which divides no MLP's width here
        {"weights": "mxfp4"},
        {"weights": "nvfp4"},
        {"weights": "nvfp4", "method": "calibrated", "dataset": DATA},
        W8A8,
        {"overrides": {"self_attn": W8A8}},
        {"overrides": {"layers.1": "int8", "o_proj": "int6"}},
        {"overrides": {"self_attn": "fp8_e4m3"}},
        {"method": "calibrated", "dataset": DATA},
    ],
    ids=lambda settings: str({key: each for key, each in settings.items() if key != "dataset"}),
)
def test_formats(name, settings):
    assert_served(portable(name, **settings))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "settings",
    [
        {"weights": "int8", "symmetric": False, "group_size": 32},
        {"activations": "int8"},
        {"activations": "int8", "symmetric": True},
        W8A8 | {"group_size": 64},
        {"weights": "fp8_e4m3"},
        {"weights": "mxfp6_e2m3"},
        {"overrides": {"down_proj": "nvfp4", "o_proj": "nvfp4"}},
        {"overrides": {"k_proj": {"group_size": 32}, "up_proj": {"group_size": -1}}},
        {"lm_head": "int4", "sizes": WHOLE_WORDS},
        {"lm_head": {"weights": "int4", "symmetric": True}, "symmetric": True},
        {"lm_head": W8A8},
        {"lm_head": "mxfp4"},
        {"weights": "nvfp4", "lm_head": "nvfp4"},
        {"embeddings": {"weights": "int4", "symmetric": True}, "lm_head": "int8"},
        {"embeddings": {"weights": "int2", "symmetric": True}},
        {"sizes": {"tie_word_embeddings": True}},
        {"sizes": ODD_HEADS, "group_size": 128},
        {"sizes": ODD_HEADS, "export_to": "compressed-tensors"},
        {"sizes": RAGGED, "export_to": "compressed-tensors"},
        {"sizes": RAGGED, "weights": "int3", "export_to": "compressed-tensors"},
    ],
    ids=str,
)
def test_dense_settings(name, settings):
    assert_served(portable(name, **settings))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_moe", {"overrides": {"experts": "nvfp4"}}),
        ("deepseek_v3", {"weights": "nvfp4"}),
        ("qwen3_5_text", {"weights": "nvfp4"}),
        ("qwen3_moe", {"modules_to_not_convert": "experts"}),
        ("qwen3_vl_moe", {"modules_to_not_convert": "experts"}),
        ("qwen2_moe", {"overrides": {"experts": "int8"}}),
        ("gemma4_text", {}),
        ("mixtral", {"sizes": ODD_HEADS}),
        ("mixtral", {"sizes": ODD_HEADS, "export_to": "compressed-tensors"}),
        ("qwen3_5_text", {"weights": "int8", "symmetric": False}),
    ],
    ids=str,
)
def test_other_settings(name, settings):
    assert_served(portable(name, **settings))


@pytest.mark.parametrize(
    "name", ["llama", "qwen3_moe", "granitemoe", "deepseek_v3", "qwen3_5_text"]
)
@pytest.mark.parametrize("bits", [3.5, 6])
def test_target_bits(name, bits):
    model = portable(name, target_bits=bits, dataset=DATA, export_to="compressed-tensors")
    assert len({each.format for each in packed_entries(model).values()}) > 1
    assert_served(model)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"overrides": {"v_proj": "int8"}}),
        ("qwen3", {"overrides": {"up_proj": "int8"}}),
        ("qwen3", {"modules_to_not_convert": "k_proj"}),
        ("deepseek_v3", {"overrides": {"q_a_proj": "int8"}}),
        ("qwen3_5_text", {"overrides": {"in_proj_z": "int8"}, "symmetric": True}),
        ("qwen3_5_text", {}),  # Its four rows of zero points fill half a word.
        ("qwen3", {"sizes": RAGGED, "group_size": -1}),
        ("qwen3", {"lm_head": "int4"}),
        ("qwen3", {"embeddings": "int4"}),
        # At a width of 128, vLLM's shape for these codes is ours by chance, but its kernel is not.
        ("qwen3", {"embeddings": {"weights": "int3", "symmetric": True}, "sizes": ODD_HEADS}),
        ("qwen3", {"embeddings": "mxfp4"}),
        ("mixtral", {"activations": "int8", "symmetric": True}),
        ("mixtral", W8A8 | {"group_size": 64}),
        ("mixtral", {"weights": "int8", "symmetric": False, "group_size": 32}),
        ("mixtral", {"weights": "int8", "symmetric": False}),
        ("mixtral", {"weights": "fp8_e4m3"}),
        ("mixtral", {"weights": "mxfp6_e2m3"}),
        ("mixtral", {"weights": "int3", "group_size": -1}),
        ("mixtral", {"weights": "int8", "sizes": ODD_HEADS}),
        ("mixtral", {"group_size": -1, "symmetric": True, "sizes": RAGGED}),
    ],
    ids=str,
)
def test_what_we_warn_of_fails(name, settings):
    assert_warned_and_not_served(portable(name, **settings))


@pytest.mark.real_model
def test_the_documented_recipe_on_the_readmes_model():
    config = HfQuantConfig("int4", export_to="compressed-tensors")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert_served(AutoModelForCausalLM.from_pretrained(name, quantization_config=config))
