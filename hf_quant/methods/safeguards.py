"""Checks that the search's guesses, and compact scales, suit a weight. Each has a fallback."""

from dataclasses import replace

import torch
from torch import Tensor

from hf_quant_kernels.formats import Layout
from hf_quant_kernels.formats.compact import LARGEST_BYTE
from hf_quant_kernels.formats.weight import round_values

from .grid import Grid, float_tiles
from .on_grid import OnGrid
from .precision import as_stored

SAMPLED_ROWS = 8
# The search gives up some plain squared error for the columns that it thinks important, and bytes
# add a little. A weight for which either costs more than this factor takes the fallback.
MOST_ERROR_GROWTH = 2
# A scale of at least this many row scales is stored closely enough that it needs no check.
LEAST_SAFE_BYTE = 4


def sampled_rows(rows: int) -> slice:
    return slice(None, None, max(1, rows // SAMPLED_ROWS))


def checked_grid(matrix: Tensor, grid: Grid, layout: Layout, portable: bool) -> Grid:
    """The searched grid, or a plain one with no column scale if that is clearly closer.

    A few rows are compared first, so that an ordinary weight costs little more time.
    """
    # A fixed format has no column scale, and its search already tries plain rounding's grid.
    if layout.format.is_fixed:
        return grid
    for rows in (sampled_rows(len(matrix)), slice(None)):
        some = matrix[rows]
        plain = OnGrid(portable).fit(some, replace(layout, rows=len(some), experts=None))
        errors = _row_errors(some, [grid.select_rows(rows), plain], layout).sum(1)
        says_nothing = len(some) < len(matrix) and not errors.any()  # as rows of zeros do
        if not (says_nothing or errors[0] > MOST_ERROR_GROWTH * errors[1]):
            return grid
    ones = None if grid.column_scale is None else torch.ones_like(grid.column_scale)
    return plain._replace(column_scale=ones)


def with_scales_that_hold(matrices: Tensor, grids: list[Grid], layout: Layout) -> Layout:
    """Return `layout`, with float16 scales if compact ones would clearly harm some row.

    Bytes span a factor of 255, so one huge weight would coarsen all the other groups of its row.
    """
    fmt = layout.format
    if not fmt.is_compact:
        return layout
    for matrix, grid in zip(matrices, grids, strict=True):
        least = grid.scales.amax(-1, keepdim=True) * (LEAST_SAFE_BYTE / LARGEST_BYTE)
        rows = ((grid.scales > 0) & (grid.scales < least)).any(-1).nonzero()[:, 0]
        if not len(rows):
            continue
        exact = grid.select_rows(rows)
        assert exact.zeros is not None
        rounded = Grid(*as_stored(exact.scales, exact.zeros, fmt), grid.column_scale)
        errors = _row_errors(matrix[rows], [rounded, exact], layout)
        if (errors[0] > MOST_ERROR_GROWTH * errors[1]).any():
            return replace(layout, format=replace(fmt, scale_dtype="float16"))
    return layout


def _row_errors(matrix: Tensor, grids: list[Grid], layout: Layout) -> Tensor:
    """Each row's squared error on each grid, [grids, rows], in a unit that avoids overflow."""
    unit = grids[0].scales.max().clamp(min=torch.finfo(torch.float32).tiny)
    errors = matrix.new_empty(len(grids), len(matrix), dtype=torch.float32)
    for grid, own in zip(grids, errors, strict=True):
        for rows, tile in float_tiles(matrix, grid.column_scale):
            padded = torch.nn.functional.pad(tile, (0, layout.padded_columns - layout.columns))
            groups = padded.view(len(tile), layout.groups, -1)
            scales = grid.scales[rows, :, None]
            zeros = 0 if grid.zeros is None else grid.zeros[rows, :, None]
            values = round_values(groups / scales.where(scales > 0, 1) + zeros, layout.format)
            error = ((values - zeros) * scales - groups).flatten(1)[:, : layout.columns] / unit
            if grid.column_scale is not None:
                error *= grid.column_scale
            own[rows] = error.square_().sum(1)
    return errors
