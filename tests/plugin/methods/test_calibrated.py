"""The solver, given statistics that it cannot use for some experts."""

import pytest
import torch

from hf_quant.config.recipe import make_recipe
from hf_quant.methods import quantize_weight
from hf_quant.methods.calibrated import Moments, calibrate_weight
from support.backends import relative_error


@pytest.mark.parametrize(
    "entry", [torch.nan, torch.inf, 1e9], ids=["NaN", "infinite", "indefinite"]
)
def test_one_unusable_expert_leaves_the_others_calibrated(entry):
    weight, recipe = torch.randn(3, 48, 64), make_recipe("int4", method="calibrated")
    x = torch.randn(2000, 8) @ torch.randn(8, 64) + 0.2 * torch.randn(2000, 64)
    gram, layout = (x.T @ x).repeat(3, 1, 1), recipe.layout(weight.shape)
    gram[1, 0, 5] = gram[1, 5, 0] = entry
    calibrated, failures = calibrate_weight(
        "w", weight, layout, recipe, lambda some: Moments(gram[some], torch.full((3,), 2e3)[some])
    )
    ours, searched = calibrated.decode(), quantize_weight("w", weight, layout, recipe).decode()
    assert failures == [1] and torch.equal(ours[1], searched[1])
    for expert in (0, 2):
        errors = [
            relative_error(each[expert] @ x.T, weight[expert] @ x.T) for each in (ours, searched)
        ]
        assert errors[0] < 0.6 * errors[1]
