"""Quantizing and converting, against MX checkpoints that AMD Quark wrote."""

import functools

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from hf_quant import HfQuantConfig, convert, ops, quantize
from support.backends import relative_error
from support.converted import converted, write_checkpoint
from support.tiny import logits, packed_entries
from support.vectors import load, metadata

FILES = pytest.mark.parametrize(
    ("file", "weights", "activations"),
    [
        ("mxfp4_weight_only", "mxfp4", None),
        ("mxfp6_e2m3", "mxfp6_e2m3", "mxfp6_e2m3"),
        ("mxfp6_e3m2", "mxfp6_e3m2", "mxfp6_e3m2"),
    ],
)


def decoded(case, module, weights):
    codes, scales = case[f"exported.{module}.weight"], case[f"exported.{module}.weight_scale"]
    if weights == "mxfp4":
        return ops.dequant_mxfp4(codes, scales, torch.bfloat16)
    return ops.dequant_mxfp6(codes, scales, torch.bfloat16, weights[2:])


def checkpoint(file):
    (case,) = load(f"quark_checkpoint_{file}")
    tensors = {
        key.removeprefix("exported."): each
        for key, each in case.items()
        if key.startswith("exported.")
    }
    return case, metadata(f"quark_checkpoint_{file}", "config.json"), tensors


@FILES
def test_we_quantize_as_quark_does(file, weights, activations):
    (case,) = load(f"quark_checkpoint_{file}")
    settings = dict(metadata(f"quark_checkpoint_{file}", "config.json"))
    del settings["quantization_config"]
    model = LlamaForCausalLM._from_config(LlamaConfig(**settings), dtype=torch.bfloat16).eval()
    model.load_state_dict({name: case[f"original.{name}"] for name in model.state_dict()})
    quantize(model, HfQuantConfig(weights, activations=activations, method="nearest"))

    layers = {name: module for name, module in model.named_modules() if hasattr(module, "qweight")}
    assert len(layers) == 7 * settings["num_hidden_layers"]
    for name, module in layers.items():
        scales = case[f"exported.{name}.weight_scale"]
        assert torch.equal(module.scales[:, : scales.shape[1]], scales)  # then padding
        assert torch.equal(module.weight, decoded(case, name, weights))
    # Quark's logits are approximate: bfloat16 sums in another order.
    assert relative_error(logits(model, case["input_ids"]), case["logits"]) < 0.02


@FILES
def test_its_checkpoints_convert(tmp_path, file, weights, activations):
    case, config, tensors = checkpoint(file)
    model = converted(write_checkpoint(tmp_path, config, tensors), tmp_path / "out")
    assert len(packed_entries(model)) == 7
    for name in packed_entries(model):
        module = model.get_submodule(name.removesuffix(".weight"))
        fmt = module.packed().layout.format
        assert (fmt.weights, fmt.activations) == (weights, activations)
        assert torch.equal(module.weight, decoded(case, name.removesuffix(".weight"), weights))
    assert relative_error(logits(model, case["input_ids"]), case["logits"]) < 0.02


def test_a_layer_may_have_its_own_format(tmp_path):
    """The two 6-bit formats have the same shapes, so only the config tells them apart."""
    _, config, tensors = checkpoint("mxfp6_e2m3")
    case, other, others = checkpoint("mxfp6_e3m2")
    tensors |= {key: each for key, each in others.items() if "up_proj" in key}
    rules = config["quantization_config"]["layer_quant_config"]
    rules["*up_proj"] = other["quantization_config"]["global_quant_config"]
    mlp = (
        converted(write_checkpoint(tmp_path, config, tensors), tmp_path / "out").model.layers[0].mlp
    )
    assert torch.equal(
        mlp.up_proj.weight, decoded(case, "model.layers.0.mlp.up_proj", "mxfp6_e3m2")
    )
    assert mlp.down_proj.packed().layout.format.weights == "mxfp6_e2m3"

    rules["*mlp*"] = config["quantization_config"]["global_quant_config"]
    with pytest.raises(ValueError, match=r"up_proj.*two formats"):
        convert(write_checkpoint(tmp_path, config, tensors), tmp_path / "again")


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("algo_config", [{"name": "rotation"}]),
        ("export.weight_format", "fake_quantized"),
        ("global_quant_config.output_tensors", {"dtype": "fp8_e4m3"}),
        ("global_quant_config.weight.dtype", "int4"),
        ("global_quant_config.input_tensors.is_dynamic", False),
        ("global_quant_config.input_tensors.scale_calculation_mode", "floor"),
    ],
)
def test_settings_that_cannot_be_held_are_named(tmp_path, path, value):
    _, config, tensors = checkpoint("mxfp6_e2m3")
    *parents, name = path.split(".")
    functools.reduce(dict.get, parents, config["quantization_config"])[name] = value
    with pytest.raises(ValueError, match=f"Cannot read .*{path}"):
        convert(write_checkpoint(tmp_path, config, tensors), tmp_path / "out")
