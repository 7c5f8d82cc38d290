"""Format version 2: the frozen sample, its specification, and when it is written."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import numpy as numpy_files
from safetensors.torch import load_file

from hf_quant import CheckpointError, HfQuantConfig
from support.backends import relative_error
from support.tiny import load, logits, packed_entries, same_tensors, saved

VERSION_1 = Path(__file__).parents[2] / "data" / "checkpoints" / "version_1"
VERSION_2 = VERSION_1.with_name("version_2")
PLANES = {3: (2, 1), 5: (4, 1), 6: (4, 2)}


def record(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


# The next three functions follow docs/checkpoints.md, and must use nothing of hf_quant's.


def read_codes(qweight, bits):
    words = qweight.view(np.uint32).astype(np.int64)
    if bits not in PLANES:
        codes = words[..., None] >> np.arange(0, 32, bits) & (1 << bits) - 1
        return codes.reshape(*words.shape[:-1], -1)
    a, b = PLANES[bits]
    blocks, r = words.reshape(*words.shape[:-1], -1, 2 * bits), a // b
    codes = [
        blocks[..., i] >> a * j & (1 << a) - 1
        | (blocks[..., 2 * a + i // r] >> a * j + b * (i % r) & (1 << b) - 1) << a
        for i in range(2 * a)
        for j in range(32 // a)
    ]
    return np.stack(codes, -1).reshape(*words.shape[:-1], -1)


def read_grid(entry, bits, scales, zeros):
    if entry["scale_dtype"] != "compact":
        return scales.view(entry["scale_dtype"]), zeros.view("<f2")
    row_scale = (scales[..., -2:].copy().view("<u2").astype("<u4") << 16).view("<f4")
    return row_scale * scales[..., :-2], zeros / 2 ** (8 - bits)


def decode(folder):
    """The weights of a checkpoint whose formats are all asymmetric integers."""
    tensors, weights = numpy_files.load_file(folder / "model.safetensors"), {}
    for entry in record(folder)["packed"]:
        bits, columns = int(entry["weights"].removeprefix("int")), entry["shape"][-1]
        size = columns if entry["group_size"] == -1 else entry["group_size"]
        tag = 1 + zlib.crc32(f"{entry['weights']} {entry['scale_dtype']}".encode()) % 8191
        for name in entry["tensors"]:
            assert tensors[name].view("<u4").tolist() == [0x7FC00000 + tag]
            module, _, attribute = name.rpartition(".")
            suffix = "" if attribute == "weight" else f"_{attribute}"
            qweight, scales, zeros, column_scale = (
                tensors.get(f"{module}.{part}{suffix}")
                for part in ("qweight", "scales", "zeros", "column_scale")
            )
            scale, zero = (
                each.astype(np.float32)[..., np.arange(columns) // size]
                for each in read_grid(entry, bits, scales, zeros)
            )
            weight = scale * (read_codes(qweight, bits)[..., :columns].astype(np.float32) - zero)
            if entry["column_scale"]:
                weight *= column_scale.view("<f2")[..., None, :]
            assert list(weight.shape) == entry["shape"]
            weights[name] = torch.from_numpy(weight)
    return weights


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_version_2_checkpoint_opens(backend, tmp_path):
    """These files never change: every release from the second on must read them."""
    model, info = load(VERSION_2, HfQuantConfig(backend=backend), output_loading_info=True)
    assert not any(info.values())
    formats = {each.format for each in packed_entries(model).values()}
    compact = {each for each in formats if each.endswith("compact-scales")}
    assert {each.split()[0] for each in compact} == {f"int{bits}" for bits in (2, 3, 4, 5, 6, 8)}
    assert {each.split()[1] for each in compact} == {"g16", "g32", "g64"}
    assert "int4 g32 asym compact-scales" in compact and "int4 g64 asym col" in formats
    expected = load_file(VERSION_2 / "expected.safetensors")
    assert relative_error(logits(model, expected.pop("input_ids")), expected.pop("logits")) < 1e-4
    again = saved(model, tmp_path)
    assert record(again)["format_version"] == 2
    assert same_tensors(decode(again), decode(VERSION_2))
    decoded = model.dequantize().state_dict()
    # `expected` holds the first two rows of each packed matrix.
    assert same_tensors({name: decoded[name][..., :2, :] for name in expected}, expected)


def test_the_specification_decodes_the_sample():
    weights, expected = decode(VERSION_2), load_file(VERSION_2 / "expected.safetensors")
    del expected["input_ids"], expected["logits"]
    assert same_tensors({name: each[..., :2, :] for name, each in weights.items()}, expected)
    decoded = load(VERSION_2).dequantize().state_dict()
    assert same_tensors({name: decoded[name] for name in weights}, weights)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6])
def test_the_specification_decodes_what_is_written_today(bits, mixtral, tmp_path):
    model = load(mixtral, HfQuantConfig(f"int{bits}", embeddings=f"int{bits}"))
    weights, names = decode(saved(model, tmp_path)), packed_entries(model)
    assert {entry["scale_dtype"] for entry in record(tmp_path)["packed"]} == {"compact"}
    decoded = model.dequantize().state_dict()
    assert same_tensors({name: decoded[name] for name in names}, weights)


@pytest.mark.parametrize(
    ("settings", "version"),
    [
        ({}, 2),
        ({"method": "nearest", "compact_scales": True}, 2),
        ({"weights": "int8", "overrides": {"q_proj": "int4"}}, 2),
        ({"weights": "int8", "lm_head": "int4"}, 2),
        ({"weights": "int8"}, 1),
        ({"compact_scales": False, "embeddings": "int4"}, 1),
        ({"group_size": 32, "embeddings": "int4"}, 1),
        ({"symmetric": True}, 1),
        ({"method": "nearest"}, 1),
        ({"portable": True}, 1),
        ({"overrides": {"layers": {"compact_scales": False}}}, 1),
    ],
)
def test_version_2_is_written_only_for_compact_scales(settings, version, llama, tmp_path):
    config = HfQuantConfig(**settings)
    assert record(saved(load(llama, config), tmp_path))["format_version"] == version
    assert load(tmp_path).config.quantization_config == config


def test_version_1_cannot_name_compact_scales(checkpoint):
    file = checkpoint / "config.json"
    file.write_text(file.read_text().replace('"format_version": 2', '"format_version": 1'))
    with pytest.raises(CheckpointError, match="compact-scales needs format_version 2, and not 1"):
        load(checkpoint)


def test_a_version_1_checkpoint_is_saved_again_as_version_1(tmp_path):
    again = record(saved(load(VERSION_1), tmp_path))
    assert again["format_version"] == 1 and again["compact_scales"] is not True
    assert again["packed"] == record(VERSION_1)["packed"]
