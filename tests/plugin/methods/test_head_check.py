"""A head that is likely to spoil the logits is named in a warning, and a sound one is not."""

import warnings

import pytest
import torch

from hf_quant import HfQuantConfig
from support.tiny import load, packed_entries, quantized, saved, tiny_model

WARNING = "makes the model's logits"


def with_steady_columns(tied):
    """A model whose vocabulary has columns that hardly differ between tokens, as GPT-2's has."""
    model = tiny_model(tie_word_embeddings=tied)
    with torch.no_grad():
        for module in {model.lm_head, model.get_input_embeddings()}:
            module.weight[:, 5::32] = 0.04 + 0.02 * module.weight[:, 5::32]
    return model


def warns(model, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = packed_entries(quantized(model, **settings))
    assert any("lm_head" in name or "embed" in name for name in names)
    return any(WARNING in str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("tied", "settings", "expected"),
    [
        (True, {"embeddings": "int4", "method": "nearest"}, True),
        (False, {"lm_head": "int4", "method": "nearest"}, True),
        (False, {"embeddings": "int4", "method": "nearest"}, False),
        (True, {"embeddings": "int4"}, False),
        (True, {"embeddings": "int8"}, False),
    ],
)
def test_steady_columns(tied, settings, expected):
    assert warns(with_steady_columns(tied), **settings) == expected


@pytest.mark.parametrize(("weights", "expected"), [("int2", True), ("int4", False)])
def test_an_ordinary_head(weights, expected):
    assert warns(tiny_model(), lm_head=weights, method="nearest") == expected


def test_a_load_warns_too(tmp_path):
    folder = saved(with_steady_columns(tied=True), tmp_path)
    with pytest.warns(UserWarning, match=f"embed_tokens.weight {WARNING}"):
        load(folder, HfQuantConfig(embeddings="int4", method="nearest"))


def test_a_column_of_zeros_is_no_cause():
    model = tiny_model()
    model.lm_head.weight.data[:, 5] = 0
    assert not warns(model, lm_head="int4")
