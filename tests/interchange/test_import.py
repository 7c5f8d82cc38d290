"""`from_pretrained` with our config, on a checkpoint of another tool's."""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedModel

import hf_quant
from hf_quant import CheckpointError, HfQuantConfig
from hf_quant.host import HostError
from support.converted import assert_holds, converted, read_checkpoint, write_checkpoint
from support.tiny import TOKENS, load, logits, packed_entries, same_tensors, saved, twin

CHECKPOINTS = Path(__file__).parents[1] / "data" / "other_tools"
AWQ, MOE = CHECKPOINTS / "autoawq", CHECKPOINTS / "gptqmodel_moe"
UP = "model.layers.0.mlp.up_proj"
SMALL_TOKENS = TOKENS % 16


def changed(source, folder, tensors=(), **settings):
    config, own = read_checkpoint(source)
    kept = {key: each for key, each in (own | dict(tensors)).items() if each is not None}
    return write_checkpoint(folder, config | settings, kept)


@pytest.mark.parametrize("name", ["gptqmodel_v1", "gptqmodel_moe", "autoawq"])
def test_with_no_format_named_the_numbers_are_kept(tmp_path, name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = load(CHECKPOINTS / name, HfQuantConfig(backend="native"), dtype=torch.float32)
    assert {entry.backend for entry in packed_entries(model).values()} == {"native"}
    assert_holds(model, load_file(CHECKPOINTS / f"{name}.safetensors"), tmp_path / "twin")
    on_disk = converted(CHECKPOINTS / name, tmp_path / "converted", dtype=torch.float32)
    reloaded = load(saved(model, tmp_path / "saved"))
    assert same_tensors(model.state_dict(), on_disk.state_dict())
    assert same_tensors(model.state_dict(), reloaded.state_dict())
    assert reloaded.config.quantization_config.to_dict() == (
        on_disk.config.quantization_config.to_dict()
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"weights": "int4", "group_size": 32, "symmetric": False},
        {"portable": True, "modules_to_not_convert": "lm_head"},
        {"fused": False},
    ],
)
def test_settings_that_the_checkpoint_meets_are_accepted(settings):
    model = load(AWQ, HfQuantConfig(**settings))
    assert same_tensors(model.state_dict(), load(AWQ, HfQuantConfig()).state_dict())
    assert model.config.quantization_config.fused == settings.get("fused", True)


@pytest.mark.parametrize(
    "settings",
    [
        {"weights": "int8"},
        {"group_size": 64},
        {"symmetric": True},
        {"compact_scales": True},
        {"activations": "int8"},
        {"method": "calibrated"},
        {"target_bits": 3},
        {"embeddings": "int8"},
        {"overrides": {"up_proj": "int8"}},
        {"modules_to_not_convert": "up_proj"},
        {"export_to": "compressed-tensors"},
    ],
)
def test_another_format_than_the_stored_one_needs_requantize(tmp_path, settings):
    message = f"{next(iter(settings))}.*requantize=True"
    with pytest.raises(ValueError, match=message):
        load(AWQ, HfQuantConfig(**settings))
    with pytest.raises(ValueError, match=message):
        hf_quant.convert(AWQ, tmp_path / "out", HfQuantConfig(**settings))
    assert os.listdir(tmp_path) == []


def test_scales_that_an_export_would_round_are_not_portable(tmp_path):
    with pytest.raises(ValueError, match=r"stored as int4 g32 asym, and not with portable=True"):
        load(AWQ, HfQuantConfig(portable=True), dtype=torch.bfloat16)
    with pytest.warns(UserWarning):
        model = load(AWQ, HfQuantConfig(portable=True, requantize=True), dtype=torch.bfloat16)
        hf_quant.export(model, tmp_path)


def test_numbers_that_cannot_be_kept_need_requantize(tmp_path):
    source = CHECKPOINTS / "gptqmodel_desc_act"
    with pytest.raises(ValueError, match=r"group order.*requantize=True"):
        load(source, HfQuantConfig())
    with pytest.raises(ValueError, match=r"group order.*requantize=True"):
        hf_quant.convert(source, tmp_path / "out")


def test_dequantize_gives_a_float_model(tmp_path):
    model = load(MOE, HfQuantConfig(dequantize=True))
    assert same_tensors(model.state_dict(), twin(load(MOE, HfQuantConfig())).state_dict())
    assert "quantization_config" not in (saved(model, tmp_path) / "config.json").read_text()
    assert same_tensors(load(tmp_path).state_dict(), model.state_dict())


def test_dequantize_goes_with_offloading_but_not_with_a_cache_setting(tmp_path):
    config = HfQuantConfig(dequantize=True)
    model = load(AWQ, config, device_map={"": "disk"}, offload_folder=tmp_path)
    assert torch.equal(logits(model, SMALL_TOKENS), logits(load(AWQ, config), SMALL_TOKENS))
    with pytest.raises(ValueError, match="cannot hold kv_cache"):
        load(AWQ, HfQuantConfig(dequantize=True, kv_cache="int8"))


def test_other_classes_take_what_they_have_a_place_for():
    whole = load(AWQ, HfQuantConfig())
    base, info = load(AWQ, HfQuantConfig(), AutoModel, output_loading_info=True)
    assert same_tensors(base.state_dict(), whole.model.state_dict())
    assert not info["missing_keys"] and set(info["unexpected_keys"]) <= {"lm_head.weight"}
    auto = AutoModelForSequenceClassification
    classifier, info = load(AWQ, HfQuantConfig(), auto, output_loading_info=True)
    assert same_tensors(classifier.model.state_dict(), whole.model.state_dict())
    assert set(info["missing_keys"]) == {"score.weight"}


@pytest.mark.parametrize("requantize", [False, True])
@pytest.mark.filterwarnings("ignore:.*second time")
def test_no_layer_is_left_random_or_half_read(tmp_path, requantize):
    config = HfQuantConfig(requantize=requantize)
    lacking = changed(AWQ, tmp_path / "lacking", {"model.norm.weight": None})
    with pytest.raises(CheckpointError, match=r"lacks model\.norm\.weight"):
        load(lacking, config)
    rotated = changed(AWQ, tmp_path / "rotated", {f"{UP}.rotation.weight": torch.eye(64)})
    with pytest.raises(ValueError, match=r"rotation\.weight.*no place"):
        load(rotated, config, AutoModel)
    scaled = changed(AWQ, tmp_path / "scaled", {"model.layers.0.mlp.act.scales": torch.ones(64)})
    with pytest.raises(ValueError, match=r"act\.scales.*no place"):
        load(scaled, config, AutoModel)
    settings, tensors = read_checkpoint(AWQ)
    moved = {key.replace(UP, f"old.{UP}"): each for key, each in tensors.items()}
    folder = write_checkpoint(tmp_path / "moved", settings, moved)
    with pytest.raises(CheckpointError, match=r"lacks layers\.0\.mlp\.up_proj.*key_mapping"):
        load(folder, config, AutoModel)
    renamed = load(folder, config, key_mapping={"^old.model": "model"})
    assert same_tensors(renamed.state_dict(), load(AWQ, config).state_dict())


@pytest.mark.parametrize("key", ["mtp.fc.weight", "model.layers.1.eh_proj.weight"])
def test_draft_layers_are_left_out_aloud(tmp_path, key):
    folder = changed(AWQ, tmp_path / "in", {key: torch.ones(4, 4)}, num_nextn_predict_layers=1)
    with pytest.warns(UserWarning, match=f"left out 1 .*{key}"):
        load(folder, HfQuantConfig())


@pytest.mark.parametrize("requantize", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.filterwarnings("ignore:.*second time")
def test_offloading_to_disk(tmp_path, is_tied, requantize):
    config, tensors = read_checkpoint(AWQ)
    head = None if is_tied else torch.randn(tensors["model.embed_tokens.weight"].shape).half()
    source = changed(AWQ, tmp_path / "in", {"lm_head.weight": head}, tie_word_embeddings=is_tied)
    config = HfQuantConfig(requantize=requantize, fused=False)
    places = {"model.rotary_emb": "cpu", "model.norm": "cpu"}
    places |= dict.fromkeys(["model.embed_tokens", "model.layers", "lm_head"], "disk")
    model = load(source, config, device_map=places, offload_folder=tmp_path / "offload")
    assert model.model.layers[0].mlp.up_proj.qweight.is_meta
    assert torch.equal(logits(model, SMALL_TOKENS), logits(load(source, config), SMALL_TOKENS))


def test_settings_in_a_file_of_their_own_are_found(tmp_path):
    config, tensors = read_checkpoint(CHECKPOINTS / "autogptq")
    settings = config.pop("quantization_config")
    folder = write_checkpoint(tmp_path / "old", config, tensors)
    with pytest.raises(CheckpointError, match=r"qweight, so it is quantized.*quantize_config"):
        load(folder, HfQuantConfig())
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    expected = load(CHECKPOINTS / "autogptq", HfQuantConfig()).state_dict()
    found = load(tmp_path, HfQuantConfig(), subfolder="old")
    assert same_tensors(found.state_dict(), expected)


def test_a_class_that_has_been_renamed_is_found_by_the_model_type(tmp_path):
    source = changed(AWQ, tmp_path / "in", architectures=["LLaMAForCausalLM"])
    model = converted(source, tmp_path / "out")
    assert model.config.architectures == ["LlamaForCausalLM"]


def test_a_config_without_a_dtype_gets_that_of_the_float_weights(tmp_path):
    source = changed(AWQ, tmp_path / "in", dtype=None, torch_dtype=None)
    assert converted(source, tmp_path / "out").dtype == torch.float16


def test_without_our_config_transformers_goes_its_own_way(monkeypatch):
    from transformers.quantizers.quantizer_awq import AwqQuantizer

    def stop(*_, **__):
        raise RuntimeError("its own quantizer")

    monkeypatch.setattr(AwqQuantizer, "validate_environment", stop)
    with pytest.raises(RuntimeError, match="its own quantizer"):
        load(AWQ)


def test_a_loader_that_passes_our_tensors_by_is_an_error(monkeypatch):
    load(AWQ, HfQuantConfig())  # This applies the patch, whose sign of having run is undone here.
    patched = PreTrainedModel._load_pretrained_model

    def unpatched(model, *arguments):
        supplied = vars(model)["hf_quant_supplied_tensors"]
        result = patched(model, *arguments)
        vars(model)["hf_quant_supplied_tensors"] = supplied
        return result

    monkeypatch.setattr(PreTrainedModel, "_load_pretrained_model", staticmethod(unpatched))
    with pytest.raises(HostError, match="did not call _load_pretrained_model"):
        load(AWQ, HfQuantConfig())
