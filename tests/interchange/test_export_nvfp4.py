"""Servers take one NVFP4 scale for the matrices that they fuse, and misread any that differ."""

import pytest
import torch
from safetensors.torch import load_file

import hf_quant
from hf_quant import HfQuantConfig, export
from hf_quant_kernels.formats import nvfp4
from support.backends import relative_error
from support.tiny import load, quantized, same_tensors, saved, tiny_model, twin

pytestmark = pytest.mark.filterwarnings("ignore:hf_quant.*(the export is exact|second time)")
FOR_SERVERS = {"export_to": "compressed-tensors"}
DATA = [{"input_ids": torch.randint(10, 100, (8, 32), generator=torch.Generator().manual_seed(0))}]
QKV = [f"model.layers.0.self_attn.{each}_proj" for each in "qkv"]
GATE_UP = [f"model.layers.0.mlp.{each}_proj" for each in ("gate", "up")]


@pytest.fixture
def model():
    model = tiny_model(num_hidden_layers=1)
    with torch.no_grad():  # The largest weights come last, when the others would be packed.
        model.get_submodule(QKV[-1]).weight.mul_(9)
        model.get_submodule(GATE_UP[-1]).weight.mul_(3)
    return model


def exported_scales(model, folder):
    export(model, folder)
    tensors = load_file(folder / "model.safetensors")
    return {name: tensors[f"{name}.weight_global_scale"].item() for name in QKV + GATE_UP}


@pytest.mark.parametrize("method", ["nearest", "search", "calibrated"])
def test_fused_layers_share_the_scale_of_their_largest_weight(model, method, tmp_path):
    data = DATA if method == "calibrated" else None
    config = HfQuantConfig("nvfp4", method=method, dataset=data, **FOR_SERVERS)
    loaded = load(saved(model, tmp_path / "float"), config)
    scales, decoded = exported_scales(loaded, tmp_path / "out"), twin(loaded)
    for names in (QKV, GATE_UP):
        peak = model.get_submodule(names[-1]).weight.abs().max()
        (shared,) = {scales[name] for name in names}
        assert shared == pytest.approx(6 * 448 / peak.item(), rel=2**-22)
        for name in names:
            found, original = (each.get_submodule(name).weight for each in (decoded, model))
            assert relative_error(found, original) < 0.12
    assert same_tensors(hf_quant.quantize(model, config).state_dict(), loaded.state_dict())


def test_requantizing_shares_the_scales_that_differed(model, tmp_path):
    apart = quantized(model, "nvfp4", method="nearest")
    config = HfQuantConfig("nvfp4", method="nearest", requantize=True, **FOR_SERVERS)
    loaded = load(saved(apart, tmp_path / "apart"), config)
    for name, each in (("loaded", loaded), ("in-memory", hf_quant.quantize(apart, config))):
        assert len(set(exported_scales(each, tmp_path / name).values())) == 2


def test_a_scale_that_cannot_be_shared_is_reported_before_quantizing(model):
    config = HfQuantConfig("nvfp4", method="nearest", **FOR_SERVERS)
    with pytest.raises(ValueError, match=r"q_proj.weight is in no file.*hf_quant.quantize"):
        options = {"config": model.config, "state_dict": model.state_dict()}
        type(model).from_pretrained(None, quantization_config=config, **options)
    partly = quantized(model, "nvfp4", method="nearest", modules_to_not_convert="v_proj")
    with pytest.raises(ValueError, match=r"q_proj.weight is packed already.*requantize=True"):
        hf_quant.quantize(partly, config)
    with pytest.warns(UserWarning, match="q_proj.weight is packed already"):
        hf_quant.quantize(partly, HfQuantConfig("nvfp4", method="nearest", portable=True))


def test_an_expert_whose_gate_and_up_scales_differ_is_refused(tmp_path):
    """Another tool's checkpoint may hold such experts, and vLLM would use the gate's for both."""
    settings = {"method": "nearest", "portable": True}
    model = quantized(tiny_model("mixtral", num_hidden_layers=1), "nvfp4", **settings)
    export(model, tmp_path / "alike")
    scales = model.model.layers[0].mlp.experts.scales_gate_up_proj
    up = scales[2, scales.shape[1] // 2 :]
    scale_bytes, row_scale = nvfp4.split_scales(up)
    up.copy_(nvfp4.join_scales(scale_bytes, 2 * row_scale))
    with pytest.raises(ValueError, match=r"gate_up_proj.*one NVFP4 scale"):
        export(model, tmp_path / "apart")
