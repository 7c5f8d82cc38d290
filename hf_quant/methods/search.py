"""The default method, which needs no data: a column scale, then a search for each group's range."""

import itertools

import torch
from torch import Tensor

from hf_quant_kernels.choose import find_helper
from hf_quant_kernels.formats import Format, Layout
from hf_quant_kernels.formats.elements import decode_float, encode_float

from . import e4m3_scales
from .grid import Columns, Grid, Method
from .guesses import column_hints, vocabulary_hints
from .nearest import min_max_grid, mx_scale
from .precision import zero_range

ROUNDS = 2  # of rounding to the grid and refitting it, from each starting range
# The shares by which a starting range is cut at each end. A negative one widens it.
CLIPS_AT_4_BITS = (-0.015, 0.03, 0.085)
MORE_CLIPS = (-0.03, 0.005, 0.04, 0.09, 0.15)  # for calibration and for whole zeros
# In a small group, a wider range often puts more weights near codes by luck. These pairs of clips
# were picked one by one, each for the most error that it saved on SmolLM2-135M's weights.
SMALL_GROUP_CLIPS = (
    *((0.02, 0.02), (0.04, -0.08), (-0.02, 0.06), (0.06, 0), (-0.08, -0.08)),
    *((-0.08, 0), (0.04, 0.08), (0.1, 0), (-0.02, -0.04)),
)
# A float format's grid repeats with each doubling, so these factors cover about one doubling.
FLOAT_SCALES = (1, 0.8, 0.9, 1.1, 1.2, 1.35, 1.5, 1.65, 1.8)


class Search(Method):
    hints = staticmethod(column_hints)

    def __init__(
        self,
        portable: bool = False,
        backend: str = "auto",
        thorough: bool = False,
        *,
        peak: float | None = None,
    ) -> None:
        super().__init__(portable, backend, peak=peak)
        self.thorough = thorough or portable

    def fit_columns(self, matrix: Tensor, fmt: Format) -> Columns:
        spread, importance = self.hints(matrix)
        if fmt.column_scale:
            return Columns(spread.half().float(), importance)
        return Columns(None, importance / spread**2)

    def fit(self, matrix: Tensor, layout: Layout, columns: Columns | None = None) -> Grid:
        if layout.format.is_nvfp4:
            columns = columns or self.fit_columns(matrix, layout.format)
            scale = e4m3_scales.matrix_scale(matrix, self.portable, self.peak)
            return e4m3_scales.fit(matrix, layout, scale, columns.importance)
        return super().fit(matrix, layout, columns)

    def fit_groups(self, groups: Tensor, importance: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        if fmt.is_mx:
            return _best_power_of_two(groups, importance, fmt), groups.new_zeros(groups.shape[:2])
        fit_grids = find_helper("fit_grids", groups.device, groups.dtype, len(groups), self.backend)
        starts = starts_for(fmt, self.thorough)
        scale, offset = fit_grids(groups, importance, fmt, starts, ROUNDS, self.portable)
        zero = -offset / scale
        # A group whose values are far from 0 can get a zero point that cannot be stored. Such a
        # group gets the min-max grid, which includes 0.
        lowest, highest = zero_range(fmt)
        unusable = ~((scale > 0) & (zero >= lowest) & (zero <= highest))
        if unusable.any():
            scale[unusable], zero[unusable] = min_max_grid(groups[unusable], fmt)
        return scale, zero.round_().abs_() if self.portable else zero


class VocabularySearch(Search):
    """The search for a head or an embedding."""

    hints = staticmethod(vocabulary_hints)


def starts_for(fmt: Format, thorough: bool = False) -> tuple[tuple[float, float], ...]:
    """Factors for the two ends of a group's range. The coarser the grid, the more clipping pays."""
    if fmt.element.is_float:
        return tuple((factor, factor) for factor in FLOAT_SCALES)
    coarseness = 2.0 ** (4 - fmt.element.bits)
    if fmt.symmetric:
        step = min(0.04 * coarseness, 0.08)
        return tuple((1 - i * step,) * 2 for i in range(9))
    if fmt.is_compact and fmt.group_size <= 32 and coarseness <= 1 and not thorough:
        return tuple((1 - a * coarseness, 1 - b * coarseness) for a, b in SMALL_GROUP_CLIPS)
    ends = [1 - clip * coarseness for clip in (MORE_CLIPS if thorough else CLIPS_AT_4_BITS)]
    return tuple(itertools.product(ends, ends))


def _best_power_of_two(groups: Tensor, importance: Tensor, fmt: Format) -> Tensor:
    """The better of the scale that may clip a block's maximum and the next one up."""

    def error(scale: Tensor) -> Tensor:
        values = groups / scale.unsqueeze(-1)
        rounded = decode_float(encode_float(values, fmt.element), fmt.element)
        return rounded.sub_(values).square_().mul_(importance).sum(-1)

    fine = mx_scale(groups.abs().amax(-1), fmt, "floor")
    return torch.where(4 * error(2 * fine) < error(fine), 2 * fine, fine)
