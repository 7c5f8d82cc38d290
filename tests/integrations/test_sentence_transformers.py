"""The library is too heavy for the development environment, so these run only if it is added."""

import pytest
import torch
from transformers import AutoModel

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant_integrations.sentence_transformers import activate
from support.tiny import packed_entries, saved, tiny_model
from support.words import word_tokenizer

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.base.modules")


@pytest.mark.parametrize("on_load", [True, False])
def test_packed_embeddings_and_a_dense_stage_save_and_reopen(on_load, tmp_path):
    activate()
    source = saved(tiny_model("bert", AutoModel), tmp_path / "float")
    word_tokenizer().save_pretrained(source)
    config = HfQuantConfig("int8", embeddings="int8")
    options = {"quantization_config": config} if on_load else {}
    model = library.SentenceTransformer(str(source), model_kwargs=options, device="cpu")
    model.append(modules.Dense(128, 128))
    if not on_load:
        hf_quant.quantize(model, config)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    reopened = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert any("word_embeddings" in name for name in packed_entries(reopened))
    assert reopened.dtype == torch.float32
    actual, expected = (each.encode(["w1 w2 w3", "w9 w8"]) for each in (reopened, model))
    assert (actual == expected).all()
