"""Converting files that GPTQ and AWQ tools wrote, and what any conversion does with bad input."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_quant import CheckpointError, convert
from support.converted import assert_holds, converted, read_checkpoint, same_bytes, write_checkpoint
from support.tiny import packed_entries

CHECKPOINTS = Path(__file__).parents[1] / "data" / "other_tools"
UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.0.mlp.experts.1.up_proj"
PARTS = ("qweight", "qzeros", "scales", "g_idx")


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("gptqmodel_v1", {"int2 g32 asym", "int3 g32 asym", "int4 g32 asym", "int8 g16 asym"}),
        ("gptqmodel_v2", {"int3 g32 asym"}),
        ("gptqmodel_moe", {"int4 g32 sym"}),
        ("autogptq", {"int3 g32 asym"}),
        ("autoawq", {"int4 g32 asym"}),
        ("autoround_gptq", {"int4 g32 sym"}),
        ("autoround_awq", {"int4 g32 asym"}),
    ],
)
def test_weights_are_as_their_writer_decodes_them(tmp_path, name, formats):
    model = converted(CHECKPOINTS / name, tmp_path / "out", dtype=torch.float32)
    assert {
        each.format for each in packed_entries(model).values() if "row" not in each.format
    } == formats
    assert_holds(model, load_file(CHECKPOINTS / f"{name}.safetensors"), tmp_path / "twin")


def test_activation_order_is_refused_unless_groups_are_static(tmp_path):
    with pytest.raises(ValueError, match=r"proj exactly: .* not in group order"):
        convert(CHECKPOINTS / "gptqmodel_desc_act", tmp_path / "out")
    assert os.listdir(tmp_path) == []
    config, tensors = read_checkpoint(CHECKPOINTS / "gptqmodel_desc_act")
    tensors |= {key: each.sort().values for key, each in tensors.items() if key.endswith("g_idx")}
    convert(write_checkpoint(tmp_path / "static", config, tensors), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptqmodel_v1", {"meta": {}}, "qzeros.*overflowed"),
        ("autoround_gptq", {"checkpoint_format": "gptq_v2"}, "qzeros.*not all 8"),
        ("autogptq", {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ("autogptq", {"bits": 5}, "bits = 5"),
        ("autogptq", {"bits": 4}, r"qweight is torch.int32 \(3, 64\)"),
        ("autogptq", {"group_size": 16}, "scales is"),
        ("autogptq", {"group_size": None}, "group_size = None"),
        ("autogptq", {"rotation": "hadamard"}, "rotation = 'hadamard'"),
        ("autogptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("autogptq", {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "adapter"),
        ("autoawq", {"version": "gemv"}, "version = 'gemv'"),
        ("autogptq", {"quant_method": "awq", "bits": 4}, "g_idx.*no place"),
        ("autoawq", {"quant_method": "bitsandbytes"}, "'bitsandbytes': hf_quant reads gptq"),
    ],
)
def test_settings_that_cannot_be_held_are_named(tmp_path, name, changes, message):
    config, tensors = read_checkpoint(CHECKPOINTS / name)
    config["quantization_config"] |= changes
    with pytest.raises(ValueError, match=message):
        convert(write_checkpoint(tmp_path / "source", config, tensors), tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


def without(module):
    return {f"{module}.{part}": None for part in PARTS}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("autoawq", {f"{UP}.qzeros": None}, f"lacks {UP}.qzeros"),
        ("autoawq", without(UP), f"lacks {UP}.weight"),
        ("autoawq", {"model.norm.weight": None}, "lacks model.norm.weight"),
        ("autoawq", {"model.norm.weight": torch.ones(3)}, r"norm.weight has shape \(3,\)"),
        ("autoawq", {f"{UP}.scales": torch.full((2, 32), torch.inf)}, f"{UP}.* infinite"),
        ("autoawq", {f"{UP}.weight": torch.ones(32, 64)}, "both as floats and quantized"),
        (
            "autoawq",
            {"model.layers.0.mlp.act_fn.scales": torch.ones(32)},
            "act_fn.scales.*no place",
        ),
        ("autogptq", {f"{UP}.bias": torch.ones(32)}, f"{UP}.bias.*no place"),
        ("gptqmodel_moe", without(EXPERT), "gate_up_proj"),
        (
            "gptqmodel_moe",
            without(EXPERT) | {f"{EXPERT}.weight": torch.ones(32, 64)},
            "it is float",
        ),
        ("gptqmodel_moe", {f"{EXPERT}.scales": torch.ones(2, 32)}, "has one format"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, name, changes, message):
    config, tensors = read_checkpoint(CHECKPOINTS / name)
    tensors = {key: each for key, each in (tensors | changes).items() if each is not None}
    with pytest.raises(ValueError, match=message):
        convert(write_checkpoint(tmp_path / "source", config, tensors), tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


def test_tensors_that_the_model_never_loads_are_left_out_aloud(tmp_path):
    config, tensors = read_checkpoint(CHECKPOINTS / "autoawq")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    with pytest.warns(UserWarning, match="left out.*inv_freq"):
        convert(write_checkpoint(tmp_path / "source", config, tensors), tmp_path / "out")


def test_an_old_folder_reads_like_a_new_one(tmp_path):
    config, tensors = read_checkpoint(CHECKPOINTS / "autogptq")
    settings = config.pop("quantization_config")
    del settings["quant_method"]
    old = write_checkpoint(tmp_path / "old", config, tensors)
    (old / "model.safetensors").rename(old / "gptq_model-3bit-32g.safetensors")
    (old / "quantize_config.json").write_text(json.dumps(settings), encoding="utf-16")
    (old / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    convert(old, tmp_path / "a")
    convert(CHECKPOINTS / "autogptq", tmp_path / "b")
    (first, a), (second, b) = (read_checkpoint(tmp_path / name) for name in "ab")
    assert first == second and same_bytes(a, b)
    assert sorted(os.listdir(tmp_path / "a")) == ["config.json", "model.safetensors"]


def test_bad_sources_are_named(tmp_path):
    config, tensors = read_checkpoint(CHECKPOINTS / "autoawq")
    cut = write_checkpoint(tmp_path / "cut", config, tensors)
    os.truncate(cut / "model.safetensors", 9000)
    custom = write_checkpoint(tmp_path / "custom", config | {"architectures": ["Mine"]}, tensors)
    plain = write_checkpoint(tmp_path / "plain", config | {"quantization_config": None}, {})
    for source, error, message in [
        (tmp_path / "absent", FileNotFoundError, "no folder"),
        (cut / "config.json", NotADirectoryError, "is a file"),
        (CHECKPOINTS, FileNotFoundError, "no config.json"),
        (cut, CheckpointError, "model.safetensors is missing or damaged"),
        (custom, ValueError, "'Mine'"),
        (plain, ValueError, "not quantized"),
        (CHECKPOINTS.parent / "checkpoints/version_1", ValueError, "already"),
    ]:
        with pytest.raises(error, match=message):
            convert(source, tmp_path / "out")
    with pytest.raises(FileExistsError):
        convert(cut, cut)
    assert sorted(os.listdir(tmp_path)) == ["custom", "cut", "plain"]
