"""NVFP4's stored form, which is part of format version 2 and must never change."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import numpy as numpy_files
from safetensors.torch import load_file, save_file
from torch import nn

import hf_quant
from hf_quant import CheckpointError, HfQuantConfig
from support.backends import relative_error
from support.tiny import load, logits, same_tensors, saved

# Its rows have unequal scales, and some scales are negative, subnormal or zero.
SAMPLE = Path(__file__).parents[2] / "data" / "checkpoints" / "version_2_nvfp4"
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


def decode(folder):
    """This follows docs/checkpoints.md, and must use nothing of hf_quant's."""

    def value(code, e_bits, m_bits, bias):
        sign, e, f = code >> e_bits + m_bits, code >> m_bits & (1 << e_bits) - 1, code % 2**m_bits
        size = 2.0 ** (np.maximum(e, 1) - bias) * ((e > 0) + f / 2**m_bits)
        return ((1 - 2 * sign) * size).astype(np.float32)

    tensors, weights = numpy_files.load_file(folder / "model.safetensors"), {}
    for entry in json.loads((folder / "config.json").read_text())["quantization_config"]["packed"]:
        columns = np.arange(entry["shape"][-1])
        for name in entry["tensors"]:
            module, _, attribute = name.rpartition(".")
            suffix = "" if attribute == "weight" else f"_{attribute}"
            words, scales = (tensors[f"{module}.{part}{suffix}"] for part in ("qweight", "scales"))
            codes = words[..., columns // 8] >> 4 * (columns % 8) & 15
            scale = value(scales[..., :-4].astype(int), 4, 3, 7) * scales[..., -4:].copy().view(
                "<f4"
            )
            weights[name] = torch.from_numpy(scale[..., columns // 16] * value(codes, 2, 1, 1))
    return weights


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_sample_opens(backend, tmp_path):
    """These files never change: every release from the second on must read them."""
    model, info = load(SAMPLE, HfQuantConfig(backend=backend), output_loading_info=True)
    assert not any(info.values())
    expected, weights = load_file(SAMPLE / "expected.safetensors"), decode(SAMPLE)
    assert relative_error(logits(model, expected["input_ids"]), expected["logits"]) < 1e-4
    assert same_tensors(decode(saved(model, tmp_path)), weights)
    decoded = model.dequantize().state_dict()
    assert len(weights) == 8 and same_tensors({name: decoded[name] for name in weights}, weights)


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
