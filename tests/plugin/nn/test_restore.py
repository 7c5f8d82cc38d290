"""Ties, once some of a model's packed weights have been replaced by float ones."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from support.adapters import adapted, packed_model
from support.backends import relative_error
from support.tiny import load, logits, saved, twin


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "auto", "stays_tied"),
    [("llama", AutoModelForCausalLM, False), ("bart", AutoModelForSeq2SeqLM, True)],
)
def test_a_head_that_was_trained_apart_from_its_embedding_reloads(
    model_type, auto, stays_tied, tmp_path
):
    """BART's encoder and decoder must go on sharing the embedding."""
    base = packed_model(model_type, auto, tied=True, embeddings="int8")
    model = adapted(base, target_modules=["q_proj"], modules_to_save=["lm_head"])
    with torch.no_grad():
        model.lm_head.modules_to_save["default"].weight.normal_()
    expected, merged = logits(model), model.merge_and_unload()
    assert merged.config.tie_word_embeddings == stays_tied
    for name, each in {"packed": merged, "float": twin(merged)}.items():
        reloaded = load(saved(each, tmp_path / name), auto=auto)
        assert relative_error(logits(reloaded), expected) < 1e-5
