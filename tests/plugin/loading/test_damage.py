"""A damaged or edited checkpoint loads as meant, or raises and names what is wrong."""

import contextlib
import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_quant import CheckpointError, HfQuantConfig
from support.tiny import load, logits, saved

LAYER = "model.layers.1.self_attn.q_proj"
PARTS = [f"{LAYER}.{part}" for part in ("qweight", "scales", "zeros", "column_scale")]


@contextlib.contextmanager
def editing(file):
    """The contents of a JSON or safetensors file, written back afterwards."""
    if file.suffix == ".json":
        yield (content := json.loads(file.read_text()))
        file.write_text(json.dumps(content))
    else:
        yield (content := {key: each.clone() for key, each in load_file(file).items()})
        save_file(content, file, {"format": "pt"})


@pytest.mark.parametrize(
    "key", [*PARTS, "model.layers.0.mlp.experts.scales_down_proj", "model.norm.weight"]
)
def test_a_missing_tensor(key, checkpoint):
    with editing(checkpoint / "model.safetensors") as tensors:
        del tensors[key]
    with pytest.raises(CheckpointError, match=f"lacks {key}"):
        load(checkpoint)


@pytest.mark.parametrize("device_map", [None, {"model.layers.1": "disk", "": "cpu"}])
@pytest.mark.parametrize(
    "change", [lambda each: each[:-2].clone(), lambda each: each.float()], ids=["shape", "dtype"]
)
@pytest.mark.parametrize("key", PARTS)
def test_a_mismatched_tensor(key, change, device_map, checkpoint):
    with editing(checkpoint / "model.safetensors") as tensors:
        tensors[key] = change(tensors[key])
    with pytest.raises(CheckpointError, match=f"{key} is torch"):
        load(checkpoint, device_map=device_map, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    "change", [lambda each: each[:1].clone(), lambda each: each.int()], ids=["shape", "dtype"]
)
def test_a_mismatched_float_tensor(change, checkpoint):
    with editing(checkpoint / "model.safetensors") as tensors:
        tensors["model.norm.weight"] = change(tensors["model.norm.weight"])
    # Where the host compares shapes itself, it names the tensor in the report that it logs.
    with pytest.raises((ValueError, RuntimeError), match=r"model\.norm\.weight|above report"):
        load(checkpoint)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e37])  # 255 times the last is infinite
def test_a_non_finite_row_scale(value, checkpoint):
    with editing(checkpoint / "model.safetensors") as tensors:
        tensors[PARTS[1]][5, -2:] = torch.tensor([value], dtype=torch.bfloat16).view(torch.uint8)
    with pytest.raises(CheckpointError, match=f"{PARTS[1]} holds NaN or infinite"):
        load(checkpoint)


def test_any_byte_is_a_compact_scale_or_zero(checkpoint):
    with editing(checkpoint / "model.safetensors") as tensors:
        tensors[PARTS[1]][:, :-2] = tensors[PARTS[2]][:] = 255  # Two of these are a float16 NaN.
    assert logits(load(checkpoint)).isfinite().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("key", "compact"), [*((key, False) for key in PARTS[1:]), (PARTS[3], True)]
)
def test_non_finite_scales(key, compact, value, llama, tmp_path):
    checkpoint = saved(load(llama, HfQuantConfig(compact_scales=compact)), tmp_path)
    with editing(checkpoint / "model.safetensors") as tensors:
        tensors[key].view(torch.float16).view(-1)[5] = value
    with pytest.raises(CheckpointError, match=f"{key} holds NaN or infinite"):
        load(checkpoint)


def test_a_nan_mx_scale_in_a_state_dict(llama):
    model = load(llama, "mxfp4")
    state = model.state_dict()
    state[PARTS[1]][3, 1] = 255
    with pytest.raises(CheckpointError, match=f"{PARTS[1]} holds NaN"):
        type(model).from_pretrained(None, config=model.config, state_dict=state)
    del state[PARTS[1]]
    with pytest.raises(CheckpointError, match=f"lacks {PARTS[1]}"):
        type(model).from_pretrained(None, config=model.config, state_dict=state)


@pytest.mark.parametrize("damage", ["removed", "truncated", "unlisted"])
def test_a_damaged_shard(damage, checkpoint, tmp_path):
    folder = saved(load(checkpoint), tmp_path / "shards", max_shard_size="30KB")
    with editing(folder / "model.safetensors.index.json") as index:
        shard = folder / index["weight_map"][PARTS[0]]
        if damage == "unlisted":
            index["weight_map"] = {
                key: file for key, file in index["weight_map"].items() if file != shard.name
            }
    if damage == "truncated":
        shard.write_bytes(shard.read_bytes()[:-100])
    else:
        shard.unlink()
    with pytest.raises(
        (CheckpointError, OSError),
        match="lacks model.layers" if damage == "unlisted" else shard.name,
    ):
        load(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(format_version=99, novelty=1), "version 99.*Upgrade"),
        (lambda config: config.update(format_version="one"), "Invalid format_version.*'one'"),
        (lambda config: config.pop("format_version"), "Invalid format_version"),
        (lambda config: config.pop("packed"), "'packed'.*must list"),
        (lambda config: [config.pop("packed"), config.pop("format_version")], "did not save it"),
        (lambda config: config["packed"][0].update(weights="int5"), "qweight is torch.int32"),
        (lambda config: config["packed"][0].update(group_size=64), "scales is torch.uint8"),
        (lambda config: config["packed"][0].update(scale_dtype="float16"), "scales is torch.uint8"),
        (lambda config: config["packed"][0].update(symmetric=True), "need asymmetric integers"),
        (lambda config: config["packed"][0].update(column_scale=False), "column_scale.*no such"),
        (lambda config: config["packed"][0].update(group_size=2**62), r"packed\[0\].*group_size"),
        (lambda config: config["packed"][0].update(shape=[128, 127]), r"shape \(128, 127\)"),
        (lambda config: config["packed"][0].update(shape=[2**31, 1]), "1 to 2147483647"),
        (lambda config: config["packed"][0].pop("scale_dtype"), "lacks scale_dtype"),
        (
            lambda config: config["packed"][0]["tensors"].remove(f"{LAYER}.weight"),
            "does not list it",
        ),
        (lambda config: config["packed"][0]["tensors"].append(f"{LAYER}.weight"), "listed twice"),
        (
            lambda config: config["packed"][0]["tensors"].append("model.norm.weight"),
            "cannot be quantized",
        ),
        (
            lambda config: config["packed"][0].update(tensors=["w"] * 1_000_001),
            "1000000 weights at most",
        ),
    ],
)
def test_a_config_that_does_not_fit(edit, message, checkpoint):
    with editing(checkpoint / "config.json") as config:
        edit(config["quantization_config"])
    with pytest.raises(CheckpointError, match=message):
        load(checkpoint)


def test_a_config_that_denies_the_zeros(llama, tmp_path):
    saved(load(llama, HfQuantConfig(compact_scales=False)), tmp_path)
    with editing(tmp_path / "config.json") as config:
        config["quantization_config"]["packed"][0]["symmetric"] = True
    with pytest.raises(CheckpointError, match=r"zeros.*has no such tensor"):
        load(tmp_path)


def test_a_hand_edited_config_is_read_as_meant(checkpoint):
    expected = logits(load(checkpoint))
    with editing(checkpoint / "config.json") as whole:
        config = whole["quantization_config"]
        config.update(
            weights=" Int4 ", format_version="2", modules_to_not_convert="lm_head", method="SEARCH"
        )
        first = config["packed"][0]
        first.update(
            weights="INT4",
            group_size=" 32",
            scale_dtype="Compact",
            symmetric="False",
            activations="None",
            shape=["128", 128.0],
        )
        config["packed"].append({**first, "tensors": f" {first['tensors'].pop()} "})
    assert torch.equal(logits(load(checkpoint)), expected)
    with editing(checkpoint / "config.json") as whole:
        whole["quantization_config"].update(a_later_setting=3, method="a later method")
    assert torch.equal(logits(load(checkpoint)), expected)
    with editing(checkpoint / "config.json") as whole:
        whole["quantization_config"]["packed"][0]["Group_Size"] = 64
    with pytest.raises(CheckpointError, match=r"'Group_Size'. Did you mean 'group_size'"):
        load(checkpoint)


JUNK = [
    *(None, True, False, 0, -1, 1, 16, 32, 128, 2**31, 2**64, 0.5),
    *("", "int8", "mxfp4", "e8m0", "float32", "float16", [], [1], [[]], {}, [4, 128, 128]),
]


def test_fuzzed_manifests_load_the_same_model_or_raise_our_error(checkpoint):
    chance, expected = random.Random(0), logits(load(checkpoint))
    clean = (checkpoint / "config.json").read_text()
    refused = 0
    for _ in range(150):
        (checkpoint / "config.json").write_text(clean)
        with editing(checkpoint / "config.json") as config:
            entry = chance.choice(config["quantization_config"]["packed"])
            # Activations are the one setting that no stored tensor bears witness to.
            key = chance.choice([key for key in entry if key != "activations"])
            if isinstance(entry[key], list) and chance.random() < 0.5:
                entry, key = entry[key], chance.randrange(len(entry[key]))
            entry[key] = chance.choice(JUNK)
        try:
            assert torch.equal(logits(load(checkpoint)), expected)
        except CheckpointError:
            refused += 1
    assert refused > 100


def test_fuzzed_headers_load_the_same_model_or_raise(checkpoint):
    chance, expected = random.Random(0), logits(load(checkpoint))
    clean = (checkpoint / "model.safetensors").read_bytes()
    header_end = 8 + int.from_bytes(clean[:8], "little")
    for _ in range(60):
        damaged = bytearray(clean)
        damaged[chance.randrange(header_end)] = chance.choice(b"0123456789IUF")
        (checkpoint / "model.safetensors").unlink()
        (checkpoint / "model.safetensors").write_bytes(damaged)
        with contextlib.suppress(CheckpointError):
            assert torch.equal(logits(load(checkpoint)), expected)
