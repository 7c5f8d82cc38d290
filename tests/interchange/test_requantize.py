"""`requantize=True` gives what decoding to a float model and quantizing that would give."""

import copy
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

import hf_quant
from hf_quant import CheckpointError, HfQuantConfig, in_memory
from hf_quant.loading import quantizing
from support.converted import read_checkpoint, write_checkpoint
from support.tiny import (
    load,
    packed_entries,
    quantized,
    same_tensors,
    saved,
    tiny_model,
    twin,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*second time")

CHECKPOINTS = Path(__file__).parents[1] / "data" / "other_tools"
DATA = [{"input_ids": (torch.arange(320) * 7 % 32).view(10, 32).roll(3, 0)}]
SETTINGS = {
    "search": {"weights": "int4"},
    "nearest": {"weights": "int3", "method": "nearest", "modules_to_not_convert": "down_proj"},
    "calibrated": {"method": "calibrated", "dataset": DATA},
    "budget": {"target_bits": 5, "dataset": DATA},
}


def again(**settings):
    return HfQuantConfig(**settings, requantize=True)


def assert_same(model, expected):
    assert packed_entries(model) and same_tensors(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("method", SETTINGS)
@pytest.mark.filterwarnings("ignore:hf_quant")
def test_another_tools_checkpoint_by_any_method(method):
    source = CHECKPOINTS / "gptqmodel_moe"
    floats = twin(load(source, HfQuantConfig(), dtype=torch.float32))
    with pytest.warns(UserWarning, match="requantizing GPTQ weights rounds them a second time"):
        model = load(source, again(**SETTINGS[method]), dtype=torch.float32)
    assert_same(model, quantized(floats, **SETTINGS[method]))


@pytest.mark.parametrize(
    ("model_type", "first", "second"),
    [
        ("llama", {}, SETTINGS["search"]),
        ("llama", {}, SETTINGS["calibrated"]),
        ("gpt2", {"embeddings": "int8"}, {"embeddings": "int4"}),
        ("gpt2", {"embeddings": "int8"}, {}),
        ("gpt2", {}, {"embeddings": "int4"}),
        ("gpt_oss", {}, {"weights": "mxfp4"}),
        ("mixtral", {}, SETTINGS["nearest"]),
    ],
)
@pytest.mark.filterwarnings("ignore:hf_quant")
def test_our_own_from_a_checkpoint_and_in_memory(tmp_path, model_type, first, second):
    model = quantized(tiny_model(model_type), "int8", **first)
    expected = quantized(twin(model), **second)
    loaded = load(saved(model, tmp_path / "int8"), again(**second))
    hf_quant.convert(tmp_path / "int8", tmp_path / "converted", again(**second))
    with pytest.warns(UserWarning, match="second time"):
        hf_quant.quantize(model, again(**second))
    reloaded = load(saved(model, tmp_path / "again"))
    for each in (loaded, load(tmp_path / "converted"), model, reloaded):
        assert_same(each, expected)
        assert hf_quant.report(each).nbytes == hf_quant.report(expected).nbytes  # Ties are kept.
    assert "requantize" not in (tmp_path / "again" / "config.json").read_text()


@pytest.mark.filterwarnings("ignore:hf_quant")
def test_a_partly_merged_model(tmp_path):
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    merged = get_peft_model(quantized(tiny_model(), "int8"), lora).merge_and_unload()
    assert "model.layers.0.self_attn.q_proj.weight" not in packed_entries(merged)
    expected = quantized(twin(merged), "int4")
    assert_same(load(saved(merged, tmp_path), again()), expected)
    assert_same(hf_quant.quantize(merged, again()), expected)


def test_a_float_model_is_simply_quantized(tmp_path):
    model = tiny_model()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(load(saved(model, tmp_path), again()), quantized(model))
        assert_same(quantized(model, requantize=True), quantized(model))


def test_without_it_our_own_checkpoint_warns_and_keeps_its_format(tmp_path):
    model = quantized(tiny_model(), "int8")
    with pytest.warns(UserWarning) as caught:
        loaded = load(saved(model, tmp_path), HfQuantConfig("int4", fused=False))
    (message,) = (str(each.message) for each in caught)
    assert "weights='int4'" in message and "requantize=True" in message
    assert not loaded.config.quantization_config.fused
    assert_same(loaded, model)
    with pytest.raises(ValueError, match=r"already quantized.*requantize=True"):
        hf_quant.quantize(model)


@pytest.mark.parametrize("settings", [{"portable": True}, {"export_to": "compressed-tensors"}])
def test_our_own_checkpoint_is_not_made_fit_for_an_export_without_it(tmp_path, settings):
    folder = saved(quantized(tiny_model(), method="nearest"), tmp_path)
    with pytest.warns(UserWarning, match=f"{next(iter(settings))}.*requantize=True"):
        load(folder, HfQuantConfig(**settings))


def test_the_warning_follows_the_weights_where_export_to_chose_the_format(tmp_path):
    folder = saved(quantized(tiny_model(), export_to="compressed-tensors"), tmp_path)
    with pytest.warns(UserWarning, match=r"int4 g64 sym.*, and not with symmetric=False"):
        load(folder, HfQuantConfig(symmetric=False))
    with pytest.warns(UserWarning) as caught:
        load(folder, HfQuantConfig(symmetric=True))
    assert not any("is stored as" in str(each.message) for each in caught)


def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    model = quantized(tiny_model("gpt2"), "int8", embeddings="int8")
    before = copy.deepcopy(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(in_memory, "quantize_weight", interrupt)
    with pytest.raises(KeyboardInterrupt):
        hf_quant.quantize(model, again())
    assert_same(model, before)
    assert hf_quant.report(model) == hf_quant.report(before)
    assert model.all_tied_weights_keys == before.all_tied_weights_keys


def test_a_damaged_checkpoint_is_not_filled_with_random_weights(tmp_path):
    config, tensors = read_checkpoint(saved(quantized(tiny_model(), "int8"), tmp_path / "whole"))
    del tensors["model.norm.weight"]
    with pytest.raises(CheckpointError, match=r"lacks model\.norm\.weight"):
        load(write_checkpoint(tmp_path / "cut", config, tensors), again())


@pytest.mark.parametrize("source", ["theirs", "ours", "memory"])
def test_only_one_float_weight_is_held_at_a_time(tmp_path, monkeypatch, source):
    model = load(CHECKPOINTS / "autoawq", HfQuantConfig())
    module = in_memory if source == "memory" else quantizing
    original, storages = module.quantize_weight, []

    def watched(name, matrices, *arguments):
        assert not any(each() for each in storages)
        storages.append(weakref.ref(matrices.untyped_storage()))
        return original(name, matrices, *arguments)

    monkeypatch.setattr(module, "quantize_weight", watched)
    if source == "memory":
        hf_quant.quantize(model, again())
    else:
        load(saved(model, tmp_path) if source == "ours" else CHECKPOINTS / "autoawq", again())
    assert len(storages) == 7


def test_it_cannot_go_with_dequantize():
    with pytest.raises(ValueError, match="leave out requantize"):
        again(dequantize=True)
