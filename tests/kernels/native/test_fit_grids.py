"""The native range search, on each build, against the reference and against known grids."""

import pytest
import torch

from hf_quant_kernels import Format
from hf_quant_kernels.formats.weight import round_values
from hf_quant_kernels.native import bindings
from hf_quant_kernels.native.kernels import NativeKernels
from hf_quant_kernels.reference.fit import fit_grids

BUILDS = bindings.runnable_builds()
STARTS = ((1.0, 1.0), (1.02, 0.97), (0.9, 0.9), (0.8, 1.2))

pytestmark = [
    pytest.mark.parametrize(
        ("fmt", "whole_zeros"),
        [
            (Format.of("int4"), False),
            (Format.of("int4"), True),
            (Format.of("int3", symmetric=True), False),
            (Format.of("int8"), True),
            (Format.of("fp6_e2m3"), False),
        ],
        ids=str,
    ),
    pytest.mark.parametrize("isa", BUILDS),
]


def search(isa, fmt, whole_zeros, groups, importance):
    """The scales and offsets that the build finds, and those that the reference does."""
    arguments = groups, importance, fmt, STARTS, 2, whole_zeros
    native = NativeKernels(bindings.open_library(BUILDS[isa])).fit_grids
    return native(*arguments), fit_grids(*arguments)


def decoded(groups, fmt, scale, offset):
    scale, offset = scale.unsqueeze(-1), offset.unsqueeze(-1)
    return round_values((groups - offset) / scale, fmt) * scale + offset


def test_every_group_gets_a_grid_as_good_as_the_references(isa, fmt, whole_zeros):
    """Two starts of nearly equal error may be ranked either way, so this compares the errors."""
    groups, importance = torch.randn(29, 7, 64), torch.randn(7, 64).exp()
    native, reference = (
        ((decoded(groups, fmt, *grids) - groups).square() * importance).sum(-1)
        for grids in search(isa, fmt, whole_zeros, groups, importance)
    )
    torch.testing.assert_close(native, reference, rtol=1e-3, atol=0)


def test_a_group_of_zeros_gets_a_grid_of_zeros(isa, fmt, whole_zeros):
    groups = torch.randn(3, 2, 64)
    groups[1, 0] = 0
    for scale, offset in search(isa, fmt, whole_zeros, groups, torch.ones(2, 64)):
        assert (scale[1, 0], offset[1, 0]) == (0, 0)
        assert scale.count_nonzero() == 5


@pytest.mark.parametrize("value", [3.0, -3.0, 3e-30, 3e30])
def test_a_constant_group_is_held_exactly(value, isa, fmt, whole_zeros):
    groups = torch.full((1, 1, 64), value)
    for grids in search(isa, fmt, whole_zeros, groups, torch.randn(1, 64).exp()):
        torch.testing.assert_close(decoded(groups, fmt, *grids), groups, rtol=1e-5, atol=0)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_values_on_a_grid_get_that_grid(size, isa, fmt, whole_zeros):
    """Squares of the largest and the smallest would leave float32's range."""
    highest, zero = fmt.value_range[1], 0 if fmt.symmetric else 4
    values = round_values(torch.linspace(-highest * fmt.symmetric, highest, 64), fmt)
    groups = ((values - zero) * size).view(1, 1, 64)
    for scale, offset in search(isa, fmt, whole_zeros, groups, torch.randn(1, 64).exp()):
        assert (scale.item() / size, offset.item() / size) == pytest.approx((1, -zero), rel=1e-5)
