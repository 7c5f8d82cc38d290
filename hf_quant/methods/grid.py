"""The steps that all methods share: tiling a matrix, and storing the grids that were picked."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format, Layout, PackedWeight
from hf_quant_kernels.formats.weight import as_bytes, encode_values, pack_codes
from hf_quant_kernels.tiling import row_slices

from .precision import stored_numbers

# float16 is subnormal below 2**-14. Down to here a scale is off by 0.4% at most, which moves only
# the ends of the range, because codes are picked for the scale as it is stored.
SMALLEST_FLOAT16_SCALE = 2.0**-17


class Grid(NamedTuple):
    """The values that a matrix's codes can stand for, in float32.

    Scales and zeros are [rows, groups], and the column scale is [columns]. NVFP4's scales are
    already E4M3 multiples of a row scale [rows, 1].
    """

    scales: Tensor
    zeros: Tensor | None
    column_scale: Tensor | None
    row_scale: Tensor | None = None

    def select_rows(self, rows: slice | Tensor) -> "Grid":
        zeros = None if self.zeros is None else self.zeros[rows]
        row_scale = None if self.row_scale is None else self.row_scale[rows]
        return Grid(self.scales[rows], zeros, self.column_scale, row_scale)


class Columns(NamedTuple):
    """What a method knows of a matrix's columns."""

    scale: Tensor | None  # already rounded to float16, in which it is stored
    importance: Tensor  # the cost of a squared error in each column, after division by `scale`


class Method(ABC):
    """A way to pick a matrix's grid without data, and its codes on that grid."""

    def __init__(
        self, portable: bool = False, backend: str = "auto", *, peak: float | None = None
    ) -> None:
        self.portable, self.backend, self.peak = portable, backend, peak

    @abstractmethod
    def fit_groups(self, groups: Tensor, importance: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        """The scale and zero [rows, G] for float32 groups [rows, G, size]."""

    def fit_columns(self, matrix: Tensor, fmt: Format) -> Columns:
        return Columns(None, matrix.new_ones(matrix.shape[1], dtype=torch.float32))

    def encode(self, groups: Tensor, scales: Tensor, zeros: Tensor | None, fmt: Format) -> Tensor:
        """The codes for groups [rows, groups, size], given the scales and zeros as stored."""
        values = groups / torch.where(scales > 0, scales, torch.inf).unsqueeze(-1)
        return encode_values(values if zeros is None else values.add_(zeros.unsqueeze(-1)), fmt)

    def fit(self, matrix: Tensor, layout: Layout, columns: Columns | None = None) -> Grid:
        fmt, size = layout.format, min(layout.group_size, layout.columns)
        column_scale, importance = columns or self.fit_columns(matrix, fmt)
        scales, zeros = matrix.new_zeros(2, layout.rows, layout.groups, dtype=torch.float32)
        whole, rest = divmod(layout.columns, size)
        for rows, tile in float_tiles(matrix, column_scale):
            scales[rows, :whole], zeros[rows, :whole] = self.fit_groups(
                tile[:, : whole * size].unflatten(1, (whole, size)),
                importance[: whole * size].view(whole, size),
                fmt,
            )
            if rest:  # fitted without its padding, which would pull the grid towards 0
                scales[rows, whole : whole + 1], zeros[rows, whole : whole + 1] = self.fit_groups(
                    tile[:, None, -rest:], importance[None, -rest:], fmt
                )
        return Grid(scales, None if fmt.symmetric else zeros, column_scale)


def float_tiles(
    matrix: Tensor, column_scale: Tensor | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield a few rows at a time, as contiguous float32 copies divided by the column scale."""
    for rows in row_slices(len(matrix), matrix.shape[1], matrix.device):
        tile = matrix[rows].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        yield rows, tile if column_scale is None else tile.div_(column_scale)


def layout_that_holds(grids: list[Grid], layout: Layout, portable: bool) -> Layout:
    """Return `layout`, with float32 scales if these grids' scales do not fit in float16.

    A portable layout never changes: its scales have the dtype that held the weights themselves.
    """
    if layout.format.scale_dtype != "float16" or portable:
        return layout
    for scales, *_ in grids:
        underflows = ((scales > 0) & (scales < SMALLEST_FLOAT16_SCALE)).any()
        if underflows or scales.max() > torch.finfo(torch.float16).max:
            return replace(layout, format=replace(layout.format, scale_dtype="float32"))
    return layout


def store(matrices: Tensor, grids: list[Grid], layout: Layout, method: Method) -> PackedWeight:
    """Round each grid to its stored precision, then pick the codes on it."""
    fmt = layout.format
    packed = PackedWeight.empty(layout, matrices.device)
    for expert, (matrix, grid) in enumerate(zip(matrices, grids, strict=True)):
        one = packed if layout.experts is None else packed.expert(expert)
        numbers = stored_numbers(grid.scales, grid.zeros, fmt, grid.row_scale)
        for part, stored in zip((one.scales, one.zeros), numbers, strict=True):
            if part is not None and stored is not None:
                part.copy_(stored)
        if one.column_scale is not None and grid.column_scale is not None:
            one.column_scale.copy_(as_bytes(grid.column_scale.half()))
        scales, zeros = one.float_scales(), one.float_zeros()
        for rows, tile in float_tiles(matrix, grid.column_scale):
            if layout.padded_columns > layout.columns:
                tile = torch.nn.functional.pad(tile, (0, layout.padded_columns - layout.columns))
            groups = tile.view(len(tile), layout.groups, -1)
            codes = method.encode(groups, scales[rows], None if zeros is None else zeros[rows], fmt)
            one.qweight[rows] = pack_codes(codes.flatten(1)[:, : layout.columns], layout)
    return packed
