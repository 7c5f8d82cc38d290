import torch

import hf_quant
from support.tiny import load, quantized, tiny_model


def test_every_weight_has_a_backend_or_a_reason_and_the_bytes_add_up(checkpoint):
    model = load(checkpoint)
    report = hf_quant.report(model)
    assert all((entry.backend is None) != (entry.reason is None) for entry in report.entries)
    assert report.nbytes == model.get_memory_footprint(return_buffers=False)


def test_the_table_folds_layers_and_explains_itself():
    model = quantized(tiny_model("mixtral"), modules_to_not_convert="layers.1.self_attn.v_proj")
    lines = [" ".join(line.split()) for line in str(hf_quant.report(model)).splitlines()]
    assert (
        "model.layers.*.self_attn.q_proj 2 int4 g32 asym col compact-scales 19.0 KiB native"
        in lines
    )
    assert (
        "model.layers.*.mlp.gate 2 float32 4.0 KiB router: a small error would pick other experts"
        in lines
    )
    assert "lm_head 1 float32 65.5 KiB output head; set lm_head= to quantize it" in lines
    assert any(line.endswith("v_proj' in modules_to_not_convert") for line in lines)
    assert lines[-3].startswith("Passed over triton: ")
    assert lines[-1] == "Fused on native: layers (tier 3) in model.layers."


def test_a_float_model_is_reported_too():
    network = torch.nn.Sequential(
        torch.nn.Conv2d(4, 4, 3), torch.nn.Linear(64, 64), torch.nn.Linear(2, 2)
    )
    reasons = [entry.reason for entry in hf_quant.report(network).entries[::2]]
    assert reasons == [
        "no quantized form of Conv2d.weight",
        "the model is not quantized",
        "too small to gain from packing",
    ]
