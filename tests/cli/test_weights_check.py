"""`inspect` passes what would load, and nothing else."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.tiny import load, saved, tiny_model

NORM, SCALES = "model.norm.weight", "model.layers.0.mlp.up_proj.scales"


def change_tensor(folder, key, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensor = change(tensors.pop(key))
    save_file(tensors | ({} if tensor is None else {key: tensor}), folder / "model.safetensors")


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("model.embed_tokens.weight", lambda _: None, "lacks model.embed_tokens.weight"),
        (NORM, lambda each: each[1:], f"{NORM} has shape"),
        (NORM, lambda each: each.int(), "should be a float"),
        (SCALES, lambda each: each.char(), f"{SCALES} is torch.int8"),
        (SCALES, lambda each: torch.full_like(each, 255), "holds NaN"),
        (None, lambda config: config.update(num_hidden_layers=3), "lacks model.layers.2."),
        (None, lambda config: config["quantization_config"].update(packed=[]), "does not list it"),
        (None, lambda config: config.update(transformers_weights="config.json"), "must name safe"),
    ],
)
def test_a_damaged_quantized_model(cli, int4, tmp_path, key, change, message):
    folder = shutil.copytree(int4, tmp_path / "in")
    if key:
        change_tensor(folder, key, change)
    else:
        change_config(folder, change)
    assert message in cli("inspect", folder, status=1).err
    with pytest.raises((ValueError, RuntimeError)):
        load(folder)


def test_a_damaged_float_model(cli, tmp_path):
    folder = saved(tiny_model("mixtral"), tmp_path / "in")
    assert "not quantized" in cli("inspect", folder).out
    expert = next(key for key in load_file(folder / "model.safetensors") if ".experts.1.w2" in key)
    change_tensor(folder, expert, lambda each: each[1:])
    assert (
        "Cannot make model.layers.0.mlp.experts.down_proj" in cli("inspect", folder, status=1).err
    )
    change_tensor(folder, expert, lambda _: None)
    assert "experts.down_proj has shape" in cli("inspect", folder, status=1).err
    (folder / "model.safetensors").unlink()
    assert "has no model.safetensors" in cli("inspect", folder, status=1).err


def test_damaged_shards(cli, int4, tmp_path):
    folder = saved(load(int4), tmp_path / "in", max_shard_size="100KB")
    path = folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    for key in ("weight_map", "metadata"):
        path.write_text(json.dumps({name: each for name, each in index.items() if name != key}))
        assert f"has no {key}" in cli("inspect", folder, status=1).err
    path.write_text(json.dumps(index))
    (folder / index["weight_map"][NORM]).unlink()
    assert f"has no {index['weight_map'][NORM]}" in cli("inspect", folder, status=1).err


def test_pickled_weights_are_quantized_but_not_checked(cli, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "in")
    torch.save(load(llama).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "are not checked" in cli("inspect", folder).err
    assert not cli("quantize", folder, "out").err


def test_a_pickled_shard_that_is_missing(cli, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "in")
    (folder / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": {NORM: "pytorch_model-00001-of-00001.bin"}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert "has no pytorch_model-00001-of-00001.bin" in cli("inspect", folder, status=1).err


@pytest.mark.parametrize("content", ["[]", '{"max_new_tokens": -1}'])
def test_a_generation_config_that_would_fail_after_the_work(cli, llama, tmp_path, content):
    folder = shutil.copytree(llama, tmp_path / "in")
    (folder / "generation_config.json").write_text(content)
    for command in (["inspect", folder], ["quantize", folder, "out"]):
        assert "generation_config.json cannot be loaded" in cli(*command, status=1).err
    with pytest.raises((ValueError, TypeError)):
        load(folder)
    (folder / "generation_config.json").write_text("{")
    assert "not quantized" in cli("inspect", folder).out
    assert load(folder).generation_config.max_new_tokens is None


def test_another_class_may_add_a_head(cli, int4):
    said = cli("inspect", int4, "--model-class", "LlamaForSequenceClassification").err
    assert "such as score.weight. They are random." in said


def test_another_class_may_not_lose_the_layers(cli, int4, tmp_path):
    folder = shutil.copytree(int4, tmp_path / "in")
    change_config(folder, lambda config: config.update(model_type="gpt_neox"))
    said = cli("inspect", folder, "--model-class", "GPTNeoXForCausalLM", status=1).err
    assert "which it has no place for" in said
    with pytest.raises(ValueError, match="which it has no place for"):
        load(folder)
