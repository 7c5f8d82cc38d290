"""Whole models in the layouts in which large ones are published, through every way in."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.checkpoint.meta_model import meta_model
from hf_quant.interchange.expected import expected_manifest
from support.backends import relative_error
from support.converted import converted, read_checkpoint, write_checkpoint
from support.published import STACKS, write_fp8, write_mxfp4, write_nvfp4
from support.reading import reader_of_settings
from support.tiny import (
    load,
    logits,
    packed_entries,
    quantized,
    same_tensors,
    saved,
    tiny_model,
    twin,
)
from support.tiny_configs import tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:hf_quant", "ignore:You passed")


def small_blocks(*arguments, **options):
    return write_fp8(*arguments, block=(32, 32), **options)


def experts_only(*arguments):
    return small_blocks(*arguments, layers=STACKS)


def per_tensor(*arguments):
    return write_fp8(*arguments, block=None)


def fused_qkv(*arguments):
    return small_blocks(*arguments, layers=r"(c_attn|c_fc|Wqkv|wqkv)\.weight$")


CASES = [
    ("qwen3", write_fp8, "fp8_e4m3"),
    ("qwen3", per_tensor, "fp8_e4m3"),
    ("deepseek_v3", small_blocks, "fp8_e4m3"),
    ("minimax_m2", small_blocks, "fp8_e4m3"),
    ("qwen3_vl_moe", experts_only, "fp8_e4m3"),
    ("gpt2", fused_qkv, "fp8_e4m3"),
    ("gpt_oss", write_mxfp4, "mxfp4"),
    ("llama", write_nvfp4, "nvfp4"),
    ("qwen3_moe", write_nvfp4, "nvfp4"),
]


def publish(folder, model_type, write):
    """The folder of a published model, and the float model that holds the same numbers."""
    auto = AutoModelForImageTextToText if "_vl" in model_type else AutoModelForCausalLM
    config, tensors = read_checkpoint(saved(tiny_model(model_type, auto), folder / "original"))
    decoded = write(folder / "published", config, tensors)
    floats = load(write_checkpoint(folder / "decoded", config, tensors | decoded), auto=auto)
    return folder / "published", floats, auto


@pytest.mark.parametrize(("model_type", "write", "weights"), CASES)
def test_it_keeps_its_numbers_or_is_requantized(tmp_path, model_type, write, weights):
    source, floats, auto = publish(tmp_path, model_type, write)
    model = load(source, HfQuantConfig(backend="native"), auto)
    entries = packed_entries(model).values()
    assert {(each.format.split()[0], each.backend) for each in entries} == {(weights, "native")}
    assert same_tensors(twin(model).state_dict(), floats.state_dict())
    assert relative_error(logits(model), logits(floats)) < 1e-4
    on_disk = converted(source, tmp_path / "converted", auto=auto)
    assert same_tensors(on_disk.state_dict(), model.state_dict())
    again = load(source, HfQuantConfig("int4", requantize=True), auto)
    assert same_tensors(again.state_dict(), quantized(floats, "int4").state_dict())


@pytest.mark.parametrize(
    ("model_type", "write", "config", "dtype"),
    [
        # Its loader takes all blocks for equal, so these divide the matrices.
        ("qwen3", small_blocks, "FineGrainedFP8Config", torch.float32),
        ("gpt_oss", write_mxfp4, "Mxfp4Config", torch.bfloat16),
    ],
)
def test_it_decodes_as_transformers_own_loader_does(tmp_path, model_type, write, config, dtype):
    source, _, _ = publish(tmp_path, model_type, write)
    theirs = load(source, getattr(transformers, config)(dequantize=True), dtype=dtype)
    ours = twin(load(source, HfQuantConfig(), dtype=dtype))
    assert same_tensors(ours.state_dict(), theirs.state_dict())


def test_one_notice_says_what_is_dropped(tmp_path):
    source, _, _ = publish(tmp_path, "llama", write_nvfp4)
    with pytest.warns(UserWarning) as caught:
        model = load(source, HfQuantConfig(kv_cache="int8"))
    (message,) = (str(each.message) for each in caught)
    assert "activations" in message and "FP8 cache" in message
    assert hf_quant.report(model).kv_cache.format == "int8"


def test_a_module_that_stays_float_is_exact_or_refused(tmp_path):
    def with_router(*arguments, **options):
        return small_blocks(*arguments, layers=r"(proj|mlp\.gate)\.weight$", **options)

    source, floats, _ = publish(tmp_path, "qwen3_moe", with_router)
    assert same_tensors(twin(load(source, HfQuantConfig())).state_dict(), floats.state_dict())
    with pytest.raises(ValueError, match=r"mlp\.gate.*bfloat16 would round.*requantize"):
        load(source, HfQuantConfig(), dtype=torch.bfloat16)


def test_a_weight_that_the_model_rescales_in_place_stays_float(tmp_path):
    def every_layer(*arguments):
        return small_blocks(*arguments, layers=r"\.(key|value|output)\.weight$")

    source, floats, _ = publish(tmp_path, "rwkv", every_layer)
    model = load(source, HfQuantConfig())
    assert packed_entries(model) and relative_error(logits(model), logits(floats)) < 1e-4


def test_kimis_ignore_list_is_matched_by_its_published_names():
    model = meta_model(AutoModelForImageTextToText, tiny_config("kimi_k25"))
    ignored = ["language_model.model.layers.*.self_attn*", "language_model.lm_head"]
    reader = reader_of_settings({"quant_algo": "NVFP4", "ignore": ignored})
    names = [name for name in expected_manifest(reader, model) if "language_model" in name]
    assert names and all(".mlp." in name for name in names)
