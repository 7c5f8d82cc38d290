"""Every entry of the table of families, both what it allows and what it does not."""

import pytest

from hf_quant.plan.export.families import FAMILIES
from support.served_models import served_model
from support.tiny import quantized
from support.vllm_verdict import assert_served, assert_warned_and_not_served

pytestmark = pytest.mark.filterwarnings("ignore")
# vLLM's classes for these have no head of their own.
ALWAYS_TIED = ("bloom", "gemma2", "paligemma/gemma2")
SECOND_BLOCK = "1"


def families(wanted=lambda family: True, but=()):
    names = [name for name, family in FAMILIES.items() if wanted(family) and name not in but]
    return pytest.mark.parametrize("name", sorted(names))


def portable(name, untied=False, skipped=(), floats=None, **settings):
    floats = FAMILIES[name].floats if floats is None else floats
    skipped = [*skipped, *floats, *(["experts"] if name == "gpt_oss" else [])]
    settings |= {"portable": True, "symmetric": True, "modules_to_not_convert": skipped}
    return quantized(served_model(name, untied), method="nearest", **settings)


@families(but=["gpt_oss"])
def test_the_recipe(name):
    assert_served(quantized(served_model(name), method="nearest", export_to="compressed-tensors"))


@families()
def test_layers_by_name_with_the_head_and_embedding_that_it_takes(name):
    family = FAMILIES[name]
    model = portable(
        name,
        untied=family.head or family.embedding,
        skipped=family.unnamed + (("kv_a_proj_with_mqa",) if name == "minicpm3" else ()),
        overrides={SECOND_BLOCK: "int8"},
        lm_head="int8" if family.head else None,
        embeddings="int8" if family.embedding else None,
    )
    assert_served(model)


@families(lambda family: not family.unnamed)
def test_a_block_that_stays_float(name):
    assert_served(portable(name, skipped=[SECOND_BLOCK]))


@families(lambda family: not family.head, but=ALWAYS_TIED)
def test_a_head_that_it_keeps_float(name):
    assert_warned_and_not_served(portable(name, untied=True, lm_head="int8"))


@families(lambda family: not family.embedding, but=ALWAYS_TIED)
def test_an_embedding_that_it_keeps_float(name):
    assert_warned_and_not_served(portable(name, untied=True, embeddings="int8"))


@families(lambda family: family.floats)
def test_modules_that_it_keeps_float(name):
    assert_warned_and_not_served(portable(name, floats=()))


@families(lambda family: family.unnamed)
def test_modules_that_it_cannot_find_by_name(name):
    assert_warned_and_not_served(portable(name, overrides={SECOND_BLOCK: "int8"}))
