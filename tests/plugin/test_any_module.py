"""`hf_quant.save` and `hf_quant.load`, and the containers that need them."""

import os

import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import hf_quant
from hf_quant import CheckpointError
from hf_quant.checkpoint.module_file import FILE
from support.tiny import load, logits, quantized, same_tensors, saved, tiny_model
from support.tiny_configs import tiny_config


class Denoiser(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.first, self.second, self.out = (nn.Linear(64, size) for size in (64, 64, width))
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(64).eval()
        self.register_buffer("steps", torch.arange(64.0) / 64, persistent=False)

    def forward(self, x):
        return self.out(self.norm(self.second(self.first(x + self.steps))))


@pytest.fixture
def module(tmp_path):
    original = Denoiser()
    original.norm.running_mean += 0.5
    module = quantized(original.bfloat16(), "int3", overrides={"out": "fp6_e3m2"})
    hf_quant.save(module, tmp_path)
    return module


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_comes_back_bit_for_bit(module, tmp_path, device):
    with torch.device(device):
        empty = Denoiser() if device == "meta" else Denoiser().bfloat16()
    loaded, x = hf_quant.load(empty, tmp_path), torch.randn(3, 64).bfloat16()
    assert loaded is empty and same_tensors(loaded.state_dict(), module.state_dict())
    assert torch.equal(loaded(x), module(x)) and loaded.first.qweight is loaded.second.qweight
    assert hf_quant.report(loaded) == hf_quant.report(module)


def test_a_float_module_keeps_its_dtype(module, tmp_path):
    loaded = hf_quant.load(Denoiser(), tmp_path)
    assert loaded.out.weight.dtype == loaded.out.bias.dtype == torch.float32


def test_a_transformers_model_on_the_meta_device(tmp_path):
    model = quantized(tiny_model("mixtral", tie_word_embeddings=True), embeddings="int8")
    hf_quant.save(model, tmp_path / "new" / "folder")
    config = tiny_config("mixtral", tie_word_embeddings=True)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config)
    loaded = hf_quant.load(empty.eval(), tmp_path / "new" / "folder")
    assert torch.equal(logits(loaded), logits(model))
    assert torch.equal(logits(load(saved(loaded, tmp_path / "usual"))), logits(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "out", nn.Linear(64, 32)), r"out.weight was saved with shape \(64"),
        (lambda m: delattr(m, "out"), "out.weight was saved, and the module has no such layer"),
        (lambda m: delattr(m, "norm"), "norm.bias was saved, and the module has no such tensor"),
        (lambda m: setattr(m, "norm", nn.BatchNorm1d(32)), "norm.weight has shape"),
        (lambda m: setattr(m, "more", nn.Linear(2, 2)), "lacks more.weight"),
    ],
)
def test_another_module_is_refused(module, tmp_path, change, message):
    change(other := Denoiser())
    with pytest.raises(CheckpointError, match=message):
        hf_quant.load(other, tmp_path)


def test_damage_is_named_and_leaves_the_module_as_it_was(module, tmp_path):
    other = Denoiser()
    before = other.state_dict()
    module.out.scales.data.fill_(255)
    hf_quant.save(module, tmp_path)
    with pytest.raises(CheckpointError, match=r"out\.scales holds NaN"):
        hf_quant.load(other, tmp_path)
    assert same_tensors(other.state_dict(), before) and type(other.first) is nn.Linear
    save_file(load_file(tmp_path / FILE), tmp_path / "bare")
    (tmp_path / "bare").replace(tmp_path / FILE)
    with pytest.raises(CheckpointError, match="no valid record"):
        hf_quant.load(other, tmp_path)
    with pytest.raises(FileNotFoundError, match="with from_pretrained"):
        hf_quant.load(other, tmp_path / "absent")


def test_a_save_that_fails_keeps_the_earlier_one(module, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    before = (tmp_path / FILE).read_bytes()
    with pytest.raises(ValueError, match="no quantized weight"):
        hf_quant.save(Denoiser(), tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError):
        hf_quant.save(quantized(Denoiser()), tmp_path)
    assert (tmp_path / FILE).read_bytes() == before
    assert sorted(os.listdir(tmp_path)) == ["config.json", FILE]


def test_a_container_that_saves_itself_is_told_the_way():
    class Published(Denoiser, PyTorchModelHubMixin):
        pass

    with pytest.warns(UserWarning, match=r"Published\.save_pretrained .* hf_quant\.save"):
        hf_quant.quantize(Published())
