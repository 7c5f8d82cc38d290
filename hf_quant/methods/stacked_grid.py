"""The grids that calibration works on, which only ever hold numbers that can be stored.

As in `gptq.py`, tensors have a leading axis of experts, and rows come last.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format, Layout, PackedWeight, compact, nvfp4
from hf_quant_kernels.formats.elements import round_float
from hf_quant_kernels.formats.weight import as_bytes, encode_values, pack_codes

from .precision import as_stored, stored_numbers, zero_range


class StackedGrid(NamedTuple):
    """Scales and zeros [experts, groups, rows]. A symmetric format's zeros are 0."""

    scales: Tensor
    zeros: Tensor
    format: Format
    # The row scale [experts, 1, rows] of a format that has one. It is fixed before any code is,
    # since a change would move every scale of its row, whose errors are already made up for.
    row_scale: Tensor | None = None

    def storable_scales(self, scales: Tensor) -> Tensor:
        if self.row_scale is None:
            return as_stored(scales, scales, self.format)[0]
        if self.format.is_nvfp4:
            return round_float(scales / self.row_scale, nvfp4.SCALE_ELEMENT).mul_(self.row_scale)
        multiples = (scales / self.row_scale).round_()
        return multiples.clamp_(1, compact.LARGEST_BYTE).mul_(self.row_scale)

    def storable_zeros(self, zeros: Tensor) -> Tensor:
        zeros = zeros.clamp(*zero_range(self.format))
        if self.row_scale is None:
            return as_stored(zeros, zeros, self.format)[1]
        step = compact.zero_step(self.format.element.bits)
        return zeros.div_(step).round_().mul_(step)

    def decode(self, values: Tensor, size: int) -> Tensor:
        """The weights that `values` [experts, columns, rows] stand for, in groups of `size`."""
        weights = values.clone()
        for group, part in enumerate(weights.split(size, 1)):
            part.sub_(self.zeros[:, group, None]).mul_(self.scales[:, group, None])
        return weights

    def pack(self, values: Tensor, layout: Layout) -> PackedWeight:
        """These very numbers as a stack of `layout`, which lacks only its column scale."""
        fmt = self.format
        padding = (0, layout.groups - self.scales.shape[1])  # groups that hold no column
        scales = torch.nn.functional.pad(self.scales.mT, padding)
        zeros = None if fmt.symmetric else torch.nn.functional.pad(self.zeros.mT, padding)
        row_scale = None if self.row_scale is None else self.row_scale.mT
        if row_scale is None or zeros is None:
            scales, zeros = stored_numbers(scales.contiguous(), zeros, fmt, row_scale)
        else:
            scales = compact.join_scales((scales / row_scale).round_(), row_scale)
            zeros = as_bytes((zeros / compact.zero_step(fmt.element.bits)).to(torch.uint8))
        codes = encode_values(values, fmt).mT.contiguous()
        return PackedWeight(layout, pack_codes(codes, layout), scales.contiguous(), zeros, None)


class Misfit(NamedTuple):
    """All that a group's loss depends on while its codes stay as they are.

    With H the cost of errors, e the errors and c the codes less `centre`, these are products of
    those and of a vector of ones.
    """

    centre: Tensor  # the codes' weighted mean, about which scale and offset are independent
    slope: Tensor  # c H e
    variance: Tensor  # c H c
    offset: Tensor | None  # 1 H e, or None if the zero is fixed. It is then the centre.
    total: Tensor  # 1 H 1


def refit(
    grid: StackedGrid, scale: Tensor, zero: Tensor, misfit: Misfit
) -> tuple[Tensor, Tensor, Tensor]:
    """The scale and zero that `grid` can store and that lose least, and the loss that they save."""
    centre, slope, variance, offset, total = misfit
    growth = slope / variance
    # If a group's codes are all equal the fit is singular, so refuse any large step.
    new_scale = grid.storable_scales(scale + growth.where(growth.abs() < scale / 2, 0))
    growth, new_zero = new_scale - scale, zero
    saved = growth * (2 * slope - growth * variance)
    if offset is not None:
        middle = scale * (centre - zero)
        new_zero = grid.storable_zeros(centre - (middle + offset / total) / new_scale)
        shift = new_scale * (centre - new_zero) - middle
        saved += shift * (2 * offset - shift * total)
    is_better = saved > 0
    return (
        new_scale.where(is_better, scale),
        new_zero.where(is_better, zero),
        saved.where(is_better, 0),
    )
