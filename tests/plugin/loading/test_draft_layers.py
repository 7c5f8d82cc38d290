"""`generate(use_mtp=True)` loads its draft layers with the conversions of the main model."""

import pytest
from transformers.core_model_loading import WeightConverter

import hf_quant
from support.tiny import load, saved


def expert_stacks(model):
    """The fused weights that the model's conversions build from a checkpoint's single experts."""
    converters = (each for each in model._weight_conversions if isinstance(each, WeightConverter))
    return {target for each in converters for target in each.target_patterns}


@pytest.mark.parametrize(
    "make",
    [
        lambda folder, _: load(folder, "int4"),
        lambda folder, _: hf_quant.quantize(load(folder)),
        lambda folder, _: load(folder, "int4").dequantize(),
        lambda folder, out: load(saved(load(folder, "int4"), out)),
    ],
    ids=["on load", "in memory", "dequantized", "reloaded"],
)
def test_a_model_keeps_the_conversions_of_its_experts(make, mixtral, tmp_path):
    assert expert_stacks(make(mixtral, tmp_path)) == expert_stacks(load(mixtral)) != set()
