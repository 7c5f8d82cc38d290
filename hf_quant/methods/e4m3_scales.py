"""NVFP4's grids. A group has only E4M3's few scales to choose from, so the search tries them.

Every method gives all rows of a matrix the one scale that other tools would give it, so the result
is NVFP4 as they define it too.
"""

import torch
from torch import Tensor

from hf_quant_kernels.formats import Layout
from hf_quant_kernels.formats.elements import FP4, decode_float, encode_float, round_float
from hf_quant_kernels.formats.nvfp4 import LARGEST_BYTE, SCALE_ELEMENT

from .grid import Grid, float_tiles
from .precision import SMALLEST_ROW_SCALE

# The search tries the bytes at these distances from the nearest. Eight bytes make a doubling, so
# the first two clip a group's largest weight, and the last ones give it the code 4 in place of 6.
BYTE_OFFSETS = (-1, -2, 1, 2, 3, 4, 5, 6)


def matrix_scale(matrices: Tensor, portable: bool, peak: float | None) -> Tensor:
    """The float32 scale [..., 1, 1] that makes each matrix's largest magnitude, or else `peak`, the
    largest code times the largest byte."""
    if peak is None:
        low, high = (each(matrices, (-2, -1), keepdim=True) for each in (torch.amin, torch.amax))
        absmax = torch.maximum(-low, high).float()
    else:
        absmax = matrices.new_full((*matrices.shape[:-2], 1, 1), peak, dtype=torch.float32)
    top = torch.full_like(absmax, FP4.largest * SCALE_ELEMENT.largest)
    scale = (absmax / top).clamp_(min=SMALLEST_ROW_SCALE)  # GPUs divide by a scalar inexactly
    # An export stores the reciprocal. Only a number that is a reciprocal is sure to come back.
    return scale.reciprocal_().reciprocal_() if portable else scale


def fit(matrix: Tensor, layout: Layout, scale: Tensor, importance: Tensor | None = None) -> Grid:
    """The nearest scales or, given each column's `importance`, those that lose least.

    `scale` is the `matrix_scale` of the whole matrix, of which these may be only some rows.
    """
    padding = (0, layout.padded_columns - layout.columns)  # zeros, which no scale rounds badly
    scales = matrix.new_empty(layout.rows, layout.groups, dtype=torch.float32)
    for rows, tile in float_tiles(matrix):
        sizes = torch.nn.functional.pad(tile, padding).abs_().view(len(tile), layout.groups, -1)
        chosen = encode_float(sizes.amax(-1) / (FP4.largest * scale), SCALE_ELEMENT)
        if importance is not None:
            costs = torch.nn.functional.pad(importance, padding).view(layout.groups, -1)
            chosen = _best_bytes(sizes.div_(scale), costs, chosen)
        scales[rows] = decode_float(chosen, SCALE_ELEMENT) * scale
    return Grid(scales, None, None, scale.expand(layout.rows, 1))


def _best_bytes(sizes: Tensor, costs: Tensor, nearest: Tensor) -> Tensor:
    """`sizes` [rows, groups, 16] are in units of the row scale. Ties keep the nearest byte."""

    def error(scale_bytes: Tensor) -> Tensor:
        scales = decode_float(scale_bytes, SCALE_ELEMENT).unsqueeze(-1)
        values = round_float(sizes / scales.where(scales > 0, torch.inf), FP4)
        return values.mul_(scales).sub_(sizes).square_().mul_(costs).sum(-1)

    best, least = nearest, error(nearest)
    for offset in BYTE_OFFSETS:
        tried = (nearest.int() + offset).clamp_(0, LARGEST_BYTE).to(torch.uint8)
        errors = error(tried)
        best, least = tried.where(errors < least, best), torch.minimum(errors, least)
    return best
