"""Rounding that lets each column make up for the errors of the others.

All of this lowers e H e' for each row's error e, where H is the inputs' Gram matrix. Tensors have a
leading axis of experts, and weights are transposed, [experts, columns, rows], so that a column is
contiguous.
"""

import torch
from torch import Tensor

from hf_quant_kernels.choose import find_helper
from hf_quant_kernels.formats import Format
from hf_quant_kernels.implementation import Kernel
from hf_quant_kernels.reference.rounding import MOST_COLUMNS

from .stacked_grid import Misfit, StackedGrid, refit

BLOCK = MOST_COLUMNS  # columns that are corrected one at a time, between large products


def take(tensor: Tensor, order: Tensor, axis: int = 1) -> Tensor:
    """Select along an axis, with each expert's own indices `order` [experts, count]."""
    shape = [*tensor.shape[:axis], order.shape[1], *tensor.shape[axis + 1 :]]
    taken = tensor.new_empty(shape)
    for own, indices, out in zip(tensor, order, taken, strict=True):
        torch.index_select(own, axis - 1, indices, out=out)
    return taken


def upper_factor(gram: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """For each expert, the upper triangular R for which R R' is `gram` in `order`, and whether
    there is one.

    The square of R's diagonal is what each column's error still costs once the later columns have
    made up for it.
    """
    backwards = order.flip(-1)
    lower, failures = torch.linalg.cholesky_ex(take(take(gram, backwards), backwards, axis=2))
    return lower.flip(-2, -1), (failures == 0) & lower.sum((-2, -1)).isfinite()


def couplings(factor: Tensor) -> Tensor:
    """At [j, i], the share of column i's error that the later column j takes on."""
    return (factor / factor.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)).mT


def round_in_order(
    target: Tensor, factor: Tensor, order: Tensor, grid: StackedGrid, size: int, backend: str
) -> Tensor:
    """GPTQ on a given grid with groups of `size`: each column is rounded after it has absorbed the
    errors of those before it."""
    coupling, errors = couplings(factor), take(target, order)
    rounded, round_columns = errors.clone(), _rounder(errors, backend)
    for first in range(0, order.shape[1], BLOCK):
        block = slice(first, first + BLOCK)
        groups = order[:, block] // size
        scales, zeros = take(grid.scales, groups), take(grid.zeros, groups)
        values, own = rounded[:, block], errors[:, block]
        values.baddbmm_(coupling[:, block, :first], errors[:, :first])
        within = coupling[:, block, block]
        values.copy_(round_columns(values, own, within, (scales, zeros), grid.format))
    return take(rounded, order.argsort(-1))


def sweep(wanted: Tensor, base: Tensor, coupling: Tensor, fmt: Format, backend: str) -> Tensor:
    """The values of one group's columns, which share a grid and are given in its steps.

    Column j rounds wanted[j] + the sum over i < j of coupling[j, i] * (base[i] - value[i]). The sum
    is added to `wanted`, and then the values are subtracted from `base`. The two may be one tensor.
    """
    round_columns, values = _rounder(wanted, backend), []
    for first in range(0, wanted.shape[1], BLOCK):
        block = slice(first, first + BLOCK)
        if first:
            wanted[:, block].baddbmm_(coupling[:, block, :first], base[:, :first])
        errors = None if base is wanted else base[:, block]
        values.append(round_columns(wanted[:, block], errors, coupling[:, block, block], None, fmt))
    return values[0] if len(values) == 1 else torch.cat(values, 1)


def _rounder(like: Tensor, backend: str) -> Kernel:
    return find_helper("round_columns", like.device, like.dtype, 1, backend)


def revisit(
    target: Tensor,
    values: Tensor,
    gram: Tensor,
    grid: StackedGrid,
    size: int,
    free_zeros: bool,
    backend: str,
) -> None:
    """One pass of coordinate descent, which changes `values` and `grid` in place.

    Each group in turn takes its best scale and zero, and then each of its columns its best codes,
    given all the others.
    """
    errors = grid.decode(values, size).neg_().add_(target)
    for group, first in enumerate(range(0, values.shape[1], size)):
        columns = slice(first, first + size)
        scale, zero = grid.scales[:, group, None], grid.zeros[:, group, None]
        codes, own = values[:, columns], gram[:, columns, columns]
        pull = gram[:, columns] @ errors
        if not grid.format.is_mx:
            misfit = _misfit(codes, own, pull, None if free_zeros else zero)
            new_scale, new_zero, _ = refit(grid, scale, zero, misfit)
            pull.baddbmm_(own, (codes - zero).mul_(scale) - (codes - new_zero).mul_(new_scale))
            scale.copy_(new_scale)
            zero.copy_(new_zero)
        costs = own.diagonal(dim1=1, dim2=2).unsqueeze(-1)
        wanted = torch.addcmul(codes, pull.div_(costs), torch.where(scale > 0, 1 / scale, 0))
        codes.copy_(sweep(wanted, codes, own / costs, grid.format, backend))
        torch.addcmul(target[:, columns], zero - codes, scale, out=errors[:, columns])


def _misfit(codes: Tensor, gram: Tensor, pull: Tensor, fixed_zero: Tensor | None) -> Misfit:
    """`gram` is the group's own part of H, and `pull` its part of H e."""
    sums = gram.sum(1, keepdim=True)
    total = sums.sum(2, keepdim=True)
    centre = sums @ codes / total if fixed_zero is None else fixed_zero
    centred = codes - centre
    return Misfit(
        centre,
        slope=(centred * pull).sum(1, keepdim=True),
        variance=(gram @ centred).mul_(centred).sum(1, keepdim=True),
        offset=pull.sum(1, keepdim=True) if fixed_zero is None else None,
        total=total,
    )
