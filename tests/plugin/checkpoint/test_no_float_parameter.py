"""OLMo's norms have no weights, so all of its parameters can be packed."""

import torch

from support.tiny import load, logits, quantized, saved, tiny_model


def test_it_keeps_its_dtype_through_a_save(tmp_path):
    model = tiny_model("olmo", dtype=torch.bfloat16, tie_word_embeddings=False)
    model = quantized(model, "int8", method="nearest", embeddings="int8", lm_head="int8")
    again = load(saved(model, tmp_path))
    assert model.dtype == again.dtype == torch.bfloat16
    assert torch.equal(logits(again), logits(model))
