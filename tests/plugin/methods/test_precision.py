import pytest
import torch

from hf_quant.config.recipe import make_recipe
from hf_quant.methods.precision import as_stored, stored_numbers, zero_range
from hf_quant_kernels.formats import Layout, PackedWeight


def random_grid(fmt, size):
    scales = torch.rand(500, 9) ** 3 * size
    scales[0], scales[1, 2:] = 0, 0
    return scales, torch.rand(500, 9) * zero_range(fmt)[1]


@pytest.mark.parametrize("size", [1e-37, 1e-9, 0.01, 1e30])
@pytest.mark.parametrize("weights", ["int2", "int4", "int8"])
def test_a_rounded_grid_is_what_is_stored_and_rounds_to_itself(weights, size):
    fmt = make_recipe(weights, symmetric=False, compact_scales=True).format
    grid = random_grid(fmt, size)
    rounded = as_stored(*grid, fmt)
    for each in (grid, rounded):
        packed = PackedWeight(Layout(fmt, 500, 288), None, *stored_numbers(*each, fmt), None)
        assert torch.equal(packed.float_scales(), rounded[0])
        assert torch.equal(packed.float_zeros(), rounded[1])


def test_a_small_scale_is_rounded_up_so_that_its_group_is_not_clipped():
    fmt = make_recipe("int4").format
    scales, _ = as_stored(torch.tensor([[255, 200.4, 3.4, 1e-3, 0]]), torch.full((1, 5), 7.5), fmt)
    assert scales.tolist() == [[255, 200, 4, 1, 0]]
