"""Saving a model of which a part is quantized, and opening a part of a quantized one."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

import hf_quant
from hf_quant import CheckpointError, HfQuantConfig
from support.tiny import (
    load,
    logits,
    packed_entries,
    quantized,
    same_tensors,
    saved,
    tiny_model,
    unfused,
)
from support.tiny_configs import tiny_config

NEAREST = HfQuantConfig(method="nearest")


def assert_reloads(model, folder, **options):
    reloaded, info = type(model).from_pretrained(
        saved(model, folder, **options), output_loading_info=True
    )
    assert not any(info.values())
    assert packed_entries(reloaded).keys() == packed_entries(model).keys()
    assert same_tensors(reloaded.state_dict(), model.state_dict())
    assert torch.equal(logits(unfused(reloaded)), logits(unfused(model)))


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp.experts"])
def test_the_parent_of_a_quantized_part_saves(part, mixtral, tmp_path):
    model = load(mixtral)
    hf_quant.quantize(model.get_submodule(part), NEAREST)
    assert packed_entries(model)
    assert_reloads(model, tmp_path / "own")
    assert_reloads(model, tmp_path / "given", state_dict=model.state_dict())
    assert not model.is_quantized  # or Trainer would refuse to train the rest


@pytest.mark.parametrize(
    "model_type, auto, part",
    [
        ("llama", AutoModelForCausalLM, "model"),
        ("t5", transformers.AutoModelForSeq2SeqLM, "encoder"),
    ],
)
def test_a_quantized_part_leaves_a_tie_with_its_parent(model_type, auto, part, tmp_path):
    model = tiny_model(model_type, auto, tie_word_embeddings=True)
    hf_quant.quantize(model.get_submodule(part), HfQuantConfig(method="nearest", embeddings="int8"))
    assert_reloads(model, tmp_path)


def test_a_model_built_from_quantized_parts_saves(tmp_path):
    encoder = quantized(tiny_model("bert", AutoModel, is_decoder=False), method="nearest")
    decoder = quantized(tiny_model("bert", add_cross_attention=True), "int8", method="nearest")
    model = transformers.EncoderDecoderModel(encoder=encoder, decoder=decoder).eval()
    assert_reloads(model, tmp_path / "joined")
    model = tiny_model()
    model.model.layers = quantized(model, "int6", method="nearest").model.layers
    assert_reloads(model, tmp_path / "layers")


def test_a_float_model_with_a_quantized_ones_config_saves_as_float(tmp_path):
    model = AutoModelForCausalLM.from_config(quantized(tiny_model(), method="nearest").config)
    assert_reloads(model.eval(), tmp_path)
    assert "quantiz" not in (tmp_path / "config.json").read_text()


@pytest.fixture(scope="module")
def mllama(tmp_path_factory):
    config = tiny_config("mllama")
    config.text_config.cross_attention_layers = [1]
    config.vision_config.num_global_layers = 1
    model = hf_quant.quantize(AutoModelForImageTextToText.from_config(config).eval(), NEAREST)
    return model, saved(model, tmp_path_factory.mktemp("mllama"))


@pytest.mark.parametrize(
    "auto, own, theirs",
    [
        (AutoModelForCausalLM, "model", "model.language_model"),
        (transformers.MllamaForCausalLM, "model", "model.language_model"),
        (transformers.MllamaVisionModel, "", "model.vision_model"),
    ],
)
def test_a_tower_opens_by_itself(auto, own, theirs, mllama):
    whole, folder = mllama
    part, info = load(folder, auto=auto, output_loading_info=True)
    assert not info["missing_keys"] and packed_entries(part)
    assert same_tensors(
        part.get_submodule(own).state_dict(), whole.get_submodule(theirs).state_dict()
    )


@pytest.mark.parametrize(
    "auto", [AutoModelForImageTextToText, AutoModelForCausalLM, transformers.MllamaVisionModel]
)
def test_a_tower_meets_the_markers_without_the_plugin(auto, mllama, tmp_path):
    config = (saved(mllama[0], tmp_path) / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace('"hf_quant"', '"not_installed"'))
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(tmp_path, auto=auto)


def test_a_model_of_towers_reloads_whole_and_dequantizes(mllama, tmp_path):
    whole, folder = mllama
    model, info = load(folder, auto=AutoModelForImageTextToText, output_loading_info=True)
    assert not any(info.values()) and same_tensors(model.state_dict(), whole.state_dict())
    model.load_state_dict(load_file(folder / "model.safetensors"))
    assert "quantiz" not in (saved(model.dequantize(), tmp_path) / "config.json").read_text()


def test_clips_towers_open_whether_packed_or_float(tmp_path):
    whole = quantized(
        tiny_model("clip", AutoModel), method="nearest", modules_to_not_convert="vision_model"
    )
    saved(whole, tmp_path)
    text = transformers.CLIPTextModel.from_pretrained(tmp_path)
    assert text.is_quantized and torch.equal(logits(text), logits(whole.text_model))
    vision = transformers.CLIPVisionModel.from_pretrained(tmp_path)
    assert not vision.is_quantized
    assert same_tensors(vision.state_dict(), whole.vision_model.state_dict())
    projected = transformers.CLIPTextModelWithProjection.from_pretrained(tmp_path)
    assert same_tensors(projected.text_projection.state_dict(), whole.text_projection.state_dict())


@pytest.mark.parametrize("old", ["model.layers.", "model.layers.1."])
def test_packed_weights_under_unknown_names_are_not_left_random(old, tmp_path):
    model = quantized(tiny_model(), method="nearest")
    file, config = saved(model, tmp_path) / "model.safetensors", tmp_path / "config.json"
    tensors = {key.replace(old, "x."): each.clone() for key, each in load_file(file).items()}
    save_file(tensors, file)
    renamed = json.loads(config.read_text().replace(old, "x."))
    config.write_text(json.dumps({**renamed, "architectures": ["Other"]}))
    with pytest.raises(CheckpointError, match=r"lacks model\.layers.*holds x\..*key_mapping"):
        load(tmp_path)
    assert torch.equal(logits(load(tmp_path, key_mapping={r"^x\.": old})), logits(model))
