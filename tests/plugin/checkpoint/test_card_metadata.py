"""The licence reaches the new card, or the user is told that it did not."""

import warnings

import pytest
from huggingface_hub.repocard import metadata_load

from hf_quant.checkpoint.card_metadata import start_card
from hf_quant.checkpoint.model_ref import ModelRef

CARD = "---\nlicense: mit\nlanguage:\n- no\n- fr\n{}---\nUn café, et de quoi écrire.\n"


def inherited(tmp_path, card):
    (tmp_path / "out").mkdir()
    (tmp_path / "README.md").write_bytes(card)
    start_card(ModelRef(tmp_path), tmp_path / "out")
    return metadata_load(tmp_path / "out" / "README.md")


@pytest.mark.parametrize(
    "card",
    [
        *(CARD.format("").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        CARD.format("").encode() + b"\x81\xe9",
        CARD.format("title: Foo: a model\n").encode(),
        CARD.format("title: Foo: a model\n").replace("\n", "\r\n").encode(),
    ],
)
def test_the_licence_is_carried(tmp_path, card):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        metadata = inherited(tmp_path, card)
    assert (metadata["license"], metadata["language"]) == ("mit", ["no", "fr"])


@pytest.mark.parametrize(
    "card",
    [
        *(b"---\nlicense: a: b\n---\n", b"---\nlicense: {a: b}\n---\n", b"---\nlicense: mit\n"),
        bytes(range(256)) * 4,
    ],
)
def test_a_licence_that_cannot_be_read_is_reported(tmp_path, card):
    with pytest.warns(UserWarning, match="in the card of"):
        assert "license" not in inherited(tmp_path, card)
