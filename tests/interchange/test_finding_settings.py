"""A quantized checkpoint is known as one wherever its settings are, and a float one never is."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, Llama4ForCausalLM

import hf_quant
from hf_quant import CheckpointError, HfQuantConfig
from support.converted import converted, read_checkpoint, write_checkpoint
from support.published import STACKS, float_checkpoint, write_nvfp4
from support.reading import CHECKPOINTS
from support.tiny import load, packed_entries, quantized, same_tensors, saved, tiny_model, twin

pytestmark = pytest.mark.filterwarnings("ignore:hf_quant")
AWQ = CHECKPOINTS / "autoawq"


def test_modelopts_own_file_beside_a_model_whose_stacks_alone_are_quantized(tmp_path):
    source = tmp_path / "published"
    decoded = write_nvfp4(source, *float_checkpoint(tmp_path / "float", "gpt_oss"), layers=STACKS)
    config, tensors = read_checkpoint(source)
    settings = {"quantization": {"quant_algo": config.pop("quantization_config")["quant_algo"]}}
    write_checkpoint(source, config, tensors)
    (source / "hf_quant_config.json").write_text(json.dumps(settings))
    models = (load(source, HfQuantConfig()), converted(source, tmp_path / "out"))
    for floats in (*map(twin, models), load(source, HfQuantConfig(dequantize=True))):
        assert same_tensors({key: floats.get_parameter(key) for key in decoded}, decoded)


@pytest.mark.parametrize("name", ["bnb_int8", "bnb_nf4", "modelopt_fp8", "autoround_mxfp4"])
def test_codes_without_settings_are_not_taken_for_weights(tmp_path, name):
    config, tensors = read_checkpoint(CHECKPOINTS / name)
    del config["quantization_config"]
    with pytest.raises(CheckpointError, match="so it is quantized"):
        load(write_checkpoint(tmp_path, config, tensors), "int4")


def test_the_class_of_one_tower_finds_the_settings_of_the_whole(tmp_path):
    auto, source = AutoModelForImageTextToText, tmp_path / "published"
    floats = read_checkpoint(saved(tiny_model("llama4", auto), tmp_path / "float"))
    write_nvfp4(source, *floats, layers=r"language_model.*proj\.weight$")
    tower = load(source, HfQuantConfig(), Llama4ForCausalLM)
    whole = load(source, HfQuantConfig(), auto)
    assert packed_entries(tower)
    assert same_tensors(tower.state_dict(), whole.language_model.state_dict())


@pytest.mark.parametrize("dequantize", [False, True])
def test_a_compression_config_is_read_and_not_saved_again(tmp_path, dequantize):
    config, tensors = read_checkpoint(AWQ)
    config["compression_config"] = config.pop("quantization_config")
    asked = HfQuantConfig(dequantize=dequantize)
    model = load(write_checkpoint(tmp_path / "old", config, tensors), asked)
    assert same_tensors(model.state_dict(), load(AWQ, asked).state_dict())
    assert "compression_config" not in read_checkpoint(saved(model, tmp_path / "out"))[0]


def test_float_weights_with_a_compression_config_and_a_repeated_key_are_quantized(tmp_path):
    model, folder = tiny_model(), tmp_path / "sparse"
    config, tensors = read_checkpoint(saved(model, tmp_path / "float"))
    config["compression_config"] = {"sparsity_config": {"format": "dense"}}
    write_checkpoint(folder, config, tensors)
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    save_file({"model.norm.weight": tensors["model.norm.weight"]}, folder / "b.safetensors")
    files = dict.fromkeys(tensors, "a.safetensors") | {"model.norm.weight": "b.safetensors"}
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert same_tensors(load(folder, "int4").state_dict(), quantized(model, "int4").state_dict())
    with pytest.raises(ValueError, match="it is not quantized"):
        hf_quant.convert(folder, tmp_path / "out")


@pytest.mark.parametrize("requantize", [False, True])
def test_convert_reads_the_weights_file_that_the_config_names(tmp_path, requantize):
    config, tensors = read_checkpoint(AWQ)
    config["transformers_weights"] = "chosen.safetensors"
    other = tensors | {"model.norm.weight": torch.zeros_like(tensors["model.norm.weight"])}
    source = write_checkpoint(tmp_path / "in", config, other)
    save_file(tensors, source / "chosen.safetensors")
    asked = HfQuantConfig(requantize=requantize)
    hf_quant.convert(source, tmp_path / "out", asked)
    assert same_tensors(load(tmp_path / "out").state_dict(), load(AWQ, asked).state_dict())
