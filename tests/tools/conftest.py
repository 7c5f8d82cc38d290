"""Other people's programs on a saved model. They never import hf_quant themselves."""

import pytest

from support.tiny import load, saved, tiny_model
from support.words import word_tokenizer

CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    source = saved(tiny_model(max_position_embeddings=512), folder / "float")
    packed = saved(load(source, "int4"), folder / "int4")
    tokenizer = word_tokenizer(eos_token="w1", chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(packed)
    return packed
