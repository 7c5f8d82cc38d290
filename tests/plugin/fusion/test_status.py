"""`fused=False`, and what `report` says about fusion."""

import json

import pytest
import torch
from torch import nn
from transformers import AutoModelForImageTextToText
from transformers.cache_utils import DynamicLayer

import hf_quant
from hf_quant import HfQuantConfig
from support.fusion import (
    CACHE,
    generate,
    lively_model,
    packed,
    packed_model,
    step_logits,
    unfused_copy,
)
from support.tiny import load, logits, saved


def lines(model):
    text = str(hf_quant.report(model)).splitlines()
    return [line for line in text if line.startswith(("Fused", "Not fused"))]


def layers_entry(model):
    (entry,) = (each for each in hf_quant.report(model).fusion if each.tier == 3)
    return entry


def assert_plain(model, calls):
    cache = generate(model)[CACHE]
    assert not calls and {type(layer) for layer in cache.layers} == {DynamicLayer}
    assert type(model.model.layers) is nn.ModuleList
    assert not any(each._forward_pre_hooks for each in model.modules())


def test_fused_false_applies_to_one_load_and_is_not_saved(llama, tmp_path, calls):
    model = load(llama, HfQuantConfig(fused=False))
    assert_plain(model, calls)
    assert lines(model) == ["Not fused: layers (tier 3) in the model, as fused=False."]
    config = json.loads((saved(model, tmp_path) / "config.json").read_text())
    assert "fused" not in config["quantization_config"]
    assert_plain(load(tmp_path, HfQuantConfig(fused=False)), calls)
    again = load(tmp_path)
    assert torch.equal(step_logits(unfused_copy(again)), step_logits(model))
    logits(again)
    assert calls.take() == {"layers", "head"}


def test_fused_false_in_memory_and_a_dequantized_model(calls):
    assert_plain(packed(lively_model(), fused=False), calls)
    plain = packed_model().dequantize()
    assert_plain(plain, calls)
    assert lines(plain) == []


def test_fusion_adds_nothing_to_the_modules_or_the_state_dict():
    model = packed_model("mixtral")
    logits(model)
    ordinary = unfused_copy(model)
    assert list(model.state_dict()) == list(ordinary.state_dict()) and repr(model) == repr(ordinary)


def test_a_family_that_is_fused_whole():
    assert lines(packed_model()) == [
        "Fused on native: head (tier 1) in lm_head.",
        "Fused on native: layers (tier 3) in model.layers.",
    ]


def test_a_family_that_is_not():
    assert lines(packed_model("gpt_oss")) == [
        "Fused on native: head (tier 1) in lm_head.",
        "Not fused: layers (tier 3) in model.layers, as GptOssModel is not one of the families "
        "that are fused whole.",
        "Fused on native: attention and cache (tier 1) in model.layers.*.self_attn x 2.",
        "Fused on native: MoE block (tier 2) in model.layers.*.mlp x 2.",
    ]


@pytest.mark.filterwarnings("ignore:.*stay float")
def test_a_vision_tower_has_no_attention_to_fuse():
    entries = hf_quant.report(packed(lively_model("llava", AutoModelForImageTextToText))).fusion
    assert {each.name for each in entries if each.backend} == {
        "lm_head",
        "model.language_model.layers",
    }


def test_the_torch_backend_fuses_nothing(calls):
    model = packed(lively_model(), backend="torch")
    step_logits(model)
    entries = hf_quant.report(model).fusion
    assert not calls and entries and all("only PyTorch can run" in each.reason for each in entries)


REASONS = {
    "the model is in training mode": lambda model: model.train(),
    "up_proj has a hook": lambda model: model.layers[1].mlp.up_proj.register_forward_hook(print),
    "layer 1 has a replaced forward": lambda model: setattr(model.layers[1], "forward", print),
    "the model's forward has been replaced": lambda model: setattr(model, "forward", print),
    "no kernel has the activation Mish": lambda model: setattr(
        model.layers[0].mlp, "act_fn", nn.Mish()
    ),
    "the attention implementation is 'flex_attention'": lambda model: setattr(
        model.config, "_attn_implementation", "flex_attention"
    ),
    "it was put in after the model was quantized": lambda model: setattr(
        model, "layers", model.layers[:2]
    ),
}


@pytest.mark.parametrize("reason", REASONS)
def test_the_reason_is_that_of_the_model_as_it_is_now(reason):
    model = packed_model()
    assert layers_entry(model).backend == "native"
    REASONS[reason](model.model)
    assert (layers_entry(model).backend, layers_entry(model).reason) == (None, reason)


def test_a_report_under_autocast():
    model = packed_model()
    with torch.autocast("cpu", torch.bfloat16):
        assert "autocast" in layers_entry(model).reason
    assert layers_entry(model).backend == "native"


def test_a_model_with_only_its_head_offloaded(llama, tmp_path, calls):
    folder = saved(load(llama, "int4"), tmp_path / "packed")
    model = load(folder, device_map={"model": "cpu", "lm_head": "disk"})
    logits(model)
    assert calls.take() == {"attention"}
    assert lines(model)[:3] == [
        "Not fused: head (tier 1) in lm_head, as it is offloaded.",
        "Not fused: layers (tier 3) in model.layers, as layer 0 has Accelerate's hook.",
        "Fused on native: attention and cache (tier 1) in model.layers.*.self_attn x 2.",
    ]
