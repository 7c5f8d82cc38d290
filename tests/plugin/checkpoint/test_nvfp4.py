"""NVFP4's stored form, which is part of format version 2 and must never change."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import hf_quant
from hf_quant import CheckpointError, HfQuantConfig
from support.tiny import load, saved

SCALES = "model.layers.0.mlp.down_proj.scales"
# One row of 36 weights: a normal scale, a subnormal one, a scale of 0 and a group of padding.
CODES = bytes.fromhex("1032547698badcfe 1032547698badcfe 7777000000000000 0000000000000000")
ROW_OF_SCALES = bytes.fromhex("7a030000 00004039")  # 320 and 3 / 512, times 3 / 2**14
VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
ROW = [value * byte * 3 / 2**14 for byte in (320, 3 / 512) for value in VALUES] + [0] * 4


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_these_bytes_always_mean_these_weights(backend):
    layer = hf_quant.quantize(nn.Linear(36, 1, bias=False), HfQuantConfig("nvfp4", backend=backend))
    state = {
        "qweight": torch.frombuffer(bytearray(CODES), dtype=torch.int32)[None],
        "scales": torch.frombuffer(bytearray(ROW_OF_SCALES), dtype=torch.uint8)[None],
    }
    layer.load_state_dict(state)
    assert layer(torch.eye(36)).flatten().tolist() == ROW


@pytest.fixture
def folder(llama, tmp_path):
    return saved(load(llama, "nvfp4"), tmp_path)


def test_the_record_and_the_marker(folder):
    file = folder / "config.json"
    record = json.loads(file.read_text())["quantization_config"]
    assert record["format_version"] == 2
    for entry in record["packed"]:
        del entry["shape"], entry["tensors"]
        assert entry == {
            "weights": "nvfp4",
            "group_size": 16,
            "symmetric": True,
            "scale_dtype": "e4m3",
            "column_scale": False,
            "activations": None,
        }
    marker = load_file(folder / "model.safetensors")[SCALES.replace("scales", "weight")]
    assert marker.view(torch.int32).tolist() == [0x7FC009ED]
    file.write_text(file.read_text().replace('"format_version": 2', '"format_version": 1'))
    with pytest.raises(CheckpointError, match="nvfp4 g16 needs format_version 2, and not 1"):
        load(folder)


def test_scales_that_are_not_finite_are_refused(folder):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    # These are the two NaN bytes, and row scales of NaN, infinity and 2**127.
    faults = [(0, [0x7F]), (3, [0xFF]), *((-4, [0, 0, each, 0x7F]) for each in (0xC0, 0x80, 0))]
    for first, damage in faults:
        scales = tensors[SCALES].clone()
        scales[5, first:][: len(damage)] = torch.tensor(damage)
        save_file({**tensors, SCALES: scales}, file, metadata={"format": "pt"})
        with pytest.raises(CheckpointError, match=f"{SCALES} holds NaN or infinite"):
            load(folder)
