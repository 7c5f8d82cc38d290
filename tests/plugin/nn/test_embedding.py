"""Packed embeddings and heads, and weights that are tied."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import hf_quant
from hf_quant import HfQuantConfig
from support.backends import relative_error
from support.tiny import load, logits, packed_entries, quantized, saved, tiny_model, twin


def stored_names(folder):
    return {
        name
        for name, tensor in load_file(folder / "model.safetensors").items()
        if tensor.numel() > 1
    }


def test_a_tied_pair_stays_float_shared_and_written_once(tmp_path):
    model = load(
        saved(load(saved(tiny_model("gemma"), tmp_path / "float"), "int4"), tmp_path / "packed")
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "lm_head.weight" not in stored_names(tmp_path / "packed")


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("setting", ["embeddings", "lm_head"])
@pytest.mark.parametrize("model_type", ["gemma", "gpt2", "t5"])
def test_either_setting_packs_a_tied_pair_once(model_type, setting, in_memory, tmp_path):
    auto = AutoModelForSeq2SeqLM if model_type == "t5" else AutoModelForCausalLM
    original = tiny_model(model_type, auto)
    if in_memory:
        model = quantized(original, **{setting: "int6"})
    else:
        model = load(saved(original, tmp_path / "float"), HfQuantConfig(**{setting: "int6"}), auto)
    reloaded = load(saved(model, tmp_path / "packed"), auto=auto)
    reloaded.tie_weights()
    for each in (model, reloaded):
        pairs = zip(
            each.lm_head.packed()[1:], each.get_input_embeddings().packed()[1:], strict=True
        )
        assert all(one is other for one, other in pairs)
    assert "lm_head.qweight" not in stored_names(tmp_path / "packed")
    assert torch.equal(logits(reloaded), logits(model))

    plain = twin(reloaded)
    assert plain.lm_head.weight is plain.get_input_embeddings().weight
    assert relative_error(logits(model), logits(plain)) < 1e-5
    assert torch.equal(logits(load(saved(plain, tmp_path / "plain"), auto=auto)), logits(plain))


def test_a_tied_pair_cannot_have_two_formats():
    with pytest.raises(ValueError, match=r"are tied.*'int8'.*'int4'"):
        quantized(tiny_model("gemma"), embeddings="int8", lm_head="int4")


def test_a_head_that_the_source_unties_keeps_its_own_weights(tmp_path):
    file = saved(tiny_model("gemma"), tmp_path / "float") / "model.safetensors"
    head = torch.randn(131, 128)
    save_file({**load_file(file), "lm_head.weight": head}, file)
    model = load(saved(load(file.parent, HfQuantConfig(lm_head="int8")), tmp_path / "packed"))
    assert relative_error(model.lm_head.weight, head) < 0.01
    assert (
        relative_error(
            model.model.embed_tokens.weight, load_file(file)["model.embed_tokens.weight"]
        )
        < 0.01
    )


def test_a_bare_model_with_packed_embeddings_gains_a_tied_head(tmp_path):
    model = quantized(tiny_model("gemma"), embeddings="int8")
    bare = load(saved(model, tmp_path / "whole"), auto=AutoModel)
    assert torch.equal(logits(load(saved(bare, tmp_path / "bare"))), logits(model))


def test_a_large_vocabulary_shrinks_and_stays_small(tmp_path):
    original = tiny_model(vocab_size=150_001, hidden_size=64, dtype=torch.bfloat16)
    model = quantized(
        original, embeddings="int4", lm_head={"weights": "int8", "activations": "int8"}
    )
    reloaded = load(saved(model, tmp_path))
    assert (
        reloaded.get_memory_footprint()
        == model.get_memory_footprint()
        < 0.41 * original.get_memory_footprint()
    )
    assert packed_entries(reloaded)["lm_head.weight"].format == "int8 row sym col act-int8"
    assert reloaded.lm_head.op == "head"
    assert torch.equal(logits(reloaded), logits(model))


@pytest.mark.parametrize(
    ("model_type", "role"),
    [("llama", "embeddings"), ("llama", "lm_head"), ("gemma", "embeddings"), ("t5", "embeddings")],
)
def test_resizing_makes_the_vocabulary_float_and_it_can_be_packed_again(model_type, role, tmp_path):
    auto = AutoModelForSeq2SeqLM if model_type == "t5" else AutoModelForCausalLM
    config = HfQuantConfig(**{role: "int8"})
    model = hf_quant.quantize(tiny_model(model_type, auto), config)
    before, packed = logits(model), packed_entries(model).keys()
    model.resize_token_embeddings(before.shape[-1])
    assert packed_entries(model).keys() == packed and torch.equal(logits(model), before)

    with pytest.warns(UserWarning, match="resizing the vocabulary turns .* into float"):
        model.resize_token_embeddings(150, pad_to_multiple_of=32, mean_resizing=False)
    after, embedding = logits(model), model.get_input_embeddings().weight
    assert after.shape[-1] == len(embedding) == 160 and embedding.requires_grad
    torch.testing.assert_close(after[..., : before.shape[-1]], before, rtol=1e-4, atol=1e-4)
    assert (model.lm_head.weight is embedding) == (model_type != "llama")
    torch.testing.assert_close(logits(load(saved(model, tmp_path), auto=auto)), after)

    hf_quant.quantize(model, config)
    assert packed_entries(load(saved(model, tmp_path), auto=auto)).keys() == packed
