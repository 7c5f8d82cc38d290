"""The best that can be had without data: a column scale, then a search over each group's range."""

import itertools

import torch
from torch import Tensor

from hf_quant_kernels.choose import find_kernel
from hf_quant_kernels.formats import Format
from hf_quant_kernels.formats.elements import decode_float, encode_float

from .grid import Columns, Method, float_tiles
from .nearest import min_max_grid, mx_scale

ROUNDS = 2
CLIPS_AT_4_BITS = (0, 0.025, 0.06)
# A float grid repeats every octave, so what matters is where in one the scale falls.
FLOAT_SCALES = (1, 0.8, 0.9, 1.1, 1.2, 1.35, 1.5, 1.65, 1.8)
SMALLEST_COLUMN_SCALE = 2.0**-6  # a dead column must not be magnified without bound


class Search(Method):
    def fit_columns(self, matrix: Tensor, fmt: Format) -> Columns:
        spread = column_spread(matrix)
        if fmt.column_scale:
            return Columns(spread.half().float(), torch.ones_like(spread))
        return Columns(None, spread**-2)

    def fit_groups(self, groups: Tensor, importance: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        if fmt.is_mx:
            return _best_power_of_two(groups, importance, fmt), groups.new_zeros(groups.shape[:2])
        fit_grids = find_kernel("fit_grids", groups.device, groups.dtype, len(groups))
        scale, offset = fit_grids(groups, importance, fmt, _starts(fmt), ROUNDS, self.portable)
        zero = -offset / scale
        # A group far from 0 can get a grid that is too, and a zero too large for float16 to place.
        highest = fmt.value_range[1]
        unusable = ~((scale > 0) & (zero >= -highest) & (zero <= 2 * highest))
        if unusable.any():
            scale[unusable], zero[unusable] = min_max_grid(groups[unusable], fmt)
        return scale, zero.round_().abs_() if self.portable else zero


def column_spread(matrix: Tensor) -> Tensor:
    """Each column's RMS, once each row is divided by its own."""
    energy = matrix.new_zeros(matrix.shape[1], dtype=torch.float32)
    for _, tile in float_tiles(matrix):
        squares = tile.div_(_or_one(tile.abs().amax(-1, keepdim=True))).square_()
        energy += squares.div_(_or_one(squares.mean(-1, keepdim=True))).sum(0)
    return (energy / _or_one(energy.mean())).sqrt_().clamp_(min=SMALLEST_COLUMN_SCALE)


def _or_one(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, 1)


def _starts(fmt: Format) -> tuple[tuple[float, float], ...]:
    """Factors for the two ends of a group's range. The coarser the grid, the more clipping pays."""
    if fmt.element.is_float:
        return tuple((factor, factor) for factor in FLOAT_SCALES)
    coarseness = 2.0 ** (4 - fmt.element.bits)
    if fmt.symmetric:
        step = min(0.04 * coarseness, 0.08)
        return tuple((1 - i * step,) * 2 for i in range(9))
    ends = [1 - clip * coarseness for clip in CLIPS_AT_4_BITS]
    return tuple(itertools.product(ends, ends))


def _best_power_of_two(groups: Tensor, importance: Tensor, fmt: Format) -> Tensor:
    """The better of the scale that may clip a block's maximum and the next one up."""

    def error(scale: Tensor) -> Tensor:
        values = groups / scale.unsqueeze(-1)
        rounded = decode_float(encode_float(values, fmt.element), fmt.element)
        return rounded.sub_(values).square_().mul_(importance).sum(-1)

    fine = mx_scale(groups.abs().amax(-1), fmt, "floor")
    return torch.where(4 * error(2 * fine) < error(fine), 2 * fine, fine)
