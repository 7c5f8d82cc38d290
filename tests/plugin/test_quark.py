"""MX weights and activations against checkpoints that AMD Quark wrote."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from backends import relative_error
from hf_quant import HfQuantConfig, ops, quantize
from tiny import logits
from vectors import load, metadata


@pytest.mark.parametrize(
    ("file", "weights", "activations"),
    [
        ("mxfp4_weight_only", "mxfp4", None),
        ("mxfp6_e2m3", "mxfp6_e2m3", "mxfp6_e2m3"),
        ("mxfp6_e3m2", "mxfp6_e3m2", "mxfp6_e3m2"),
    ],
)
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
        codes, scales = case[f"exported.{name}.weight"], case[f"exported.{name}.weight_scale"]
        assert torch.equal(module.scales[:, : scales.shape[1]], scales)  # then padding
        if weights == "mxfp4":
            expected = ops.dequant_mxfp4(codes, scales, torch.bfloat16)
        else:
            expected = ops.dequant_mxfp6(codes, scales, torch.bfloat16, weights[2:])
        assert torch.equal(module.weight, expected)
    # Quark's logits are approximate: bfloat16 sums in another order.
    assert relative_error(logits(model, case["input_ids"]), case["logits"]) < 0.02
