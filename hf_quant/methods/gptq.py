"""Rounding that lets each column make up for the errors of the others.

All of this lowers e H e' for each row's error e, where H is the inputs' Gram matrix. Tensors have a
leading axis of experts, and weights are transposed, [experts, columns, rows], so that a column is
contiguous.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format
from hf_quant_kernels.formats.weight import round_values

BLOCK = 64  # columns that are corrected one at a time, between large products


class StackedGrid(NamedTuple):
    """The grids of several matrices, transposed: scales and zeros [experts, groups, rows].

    They are already rounded to the precision in which they will be stored.
    """

    scales: Tensor
    zeros: Tensor
    group_size: int

    def decode(self, values: Tensor) -> Tensor:
        groups = torch.arange(values.shape[1], device=values.device) // self.group_size
        return (values - self.zeros[:, groups]).mul_(self.scales[:, groups])


def take(tensor: Tensor, order: Tensor) -> Tensor:
    """Select along the second axis, with each expert's own indices `order` [experts, columns]."""
    return tensor[torch.arange(len(order), device=order.device)[:, None], order]


def reorder(gram: Tensor, order: Tensor) -> Tensor:
    return take(take(gram, order).mT, order)


def upper_factor(gram: Tensor) -> tuple[Tensor, Tensor]:
    """For each expert, the upper triangular R with R R' = `gram`, and whether there is one.

    The square of R's diagonal is what each column's error still costs once the later columns have
    made up for it.
    """
    lower, failures = torch.linalg.cholesky_ex(gram.flip(-2, -1))
    return lower.flip(-2, -1), (failures == 0) & lower.sum((-2, -1)).isfinite()


def round_in_order(
    target: Tensor, factor: Tensor, order: Tensor, grid: StackedGrid, fmt: Format
) -> Tensor:
    """GPTQ: each column is rounded after it has absorbed the errors of those before it. `factor`
    is the `upper_factor` of the reordered Gram matrix."""
    coupling = (factor / factor.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)).mT
    ordered = take(target, order)
    return _sweep(ordered, ordered.clone(), coupling, order, grid, fmt)


def round_again(
    target: Tensor, values: Tensor, gram: Tensor, order: Tensor, grid: StackedGrid, fmt: Format
) -> Tensor:
    """One pass of coordinate descent: each column takes its best codes, given all the others."""
    weight, coupling = grid.decode(values), gram / gram.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
    wanted = take(torch.baddbmm(weight, coupling, target - weight), order)
    return _sweep(take(weight, order), wanted, reorder(coupling.mT, order), order, grid, fmt)


def _sweep(
    base: Tensor, wanted: Tensor, coupling: Tensor, order: Tensor, grid: StackedGrid, fmt: Format
) -> Tensor:
    """Column j rounds wanted[j] + the sum over i < j of coupling[j, i] * (base[i] - rounded[i]).

    The arguments are in `order`, and are overwritten. The values come back in the weight's order.
    """
    for first in range(0, order.shape[1], BLOCK):
        block = slice(first, first + BLOCK)
        groups = order[:, block] // grid.group_size
        scales, zeros = take(grid.scales, groups), take(grid.zeros, groups)
        inverses = torch.where(scales > 0, 1 / scales, 0)
        values, errors = wanted[:, block], base[:, block]
        values.baddbmm_(coupling[:, block, :first], base[:, :first])
        within = coupling[:, block, block].contiguous()
        columns = (each.split(1, 1) for each in (values, errors, scales, zeros, inverses, within))
        for j, (value, error, scale, zero, inverse, row) in enumerate(zip(*columns, strict=True)):
            exact = torch.baddbmm(value, row[:, :, :j], errors[:, :j])
            value.copy_(round_values(torch.addcmul(zero, exact, inverse), fmt))
            error.addcmul_(zero - value, scale)
    return take(wanted, order.argsort(-1))


def refit(
    target: Tensor, values: Tensor, gram: Tensor, grid: StackedGrid, free_zeros: bool
) -> StackedGrid:
    """With the codes fixed, give each group in turn its best scale and zero."""
    scales, zeros, size = grid.scales.clone(), grid.zeros.clone(), grid.group_size
    errors = target - grid.decode(values)
    for group, first in enumerate(range(0, values.shape[1], size)):
        columns = slice(first, first + size)
        scale, zero = scales[:, group], zeros[:, group]
        steps, own = values[:, columns] - zero.unsqueeze(1), gram[:, columns, columns]
        pull = gram[:, columns] @ errors
        centre = torch.zeros_like(zero)
        shift = torch.zeros_like(zero)
        if free_zeros:
            # Centring the codes on their weighted mean lets scale and shift be fitted separately.
            sums = own.sum(-1, keepdim=True)
            centre, shift = (steps * sums).sum(1) / sums.sum(1), pull.sum(1) / sums.sum(1)
        centred = steps - centre.unsqueeze(1)
        growth = (centred * pull).sum(1) / (centred * (own @ centred)).sum(1)
        new_scale = scale + growth
        new_zero = zero + (growth * centre - shift) / new_scale
        # If a group's codes are all equal the fit is singular, so refuse any large step.
        usable = (growth.abs() < scale / 2) & ((new_zero - zero).abs() < 2)
        new_scale, new_zero = new_scale.where(usable, scale), new_zero.where(usable, zero)
        errors[:, columns] += steps * scale.unsqueeze(1)
        errors[:, columns] -= (values[:, columns] - new_zero.unsqueeze(1)) * new_scale.unsqueeze(1)
        scales[:, group], zeros[:, group] = new_scale, new_zero
    return StackedGrid(scales, zeros, size)
