"""GPTQ for compact formats, in which each group picks its grid when its turn comes.

A grid that was fitted to the float weights no longer suits them once they have absorbed the errors
of other columns. So a group is rounded on several grids, and keeps the one that really loses least.
The smaller the group, the more those losses differ.
"""

import itertools

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format, compact

from .gptq import couplings, sweep, take
from .precision import SMALLEST_ROW_SCALE
from .stacked_grid import Misfit, StackedGrid, refit

# How far a grid's end may lie within the group's extreme, in steps. Every pair of ends is tried.
CLIPS = (-0.3, -0.05, 0.2, 0.45, 0.75, 1.1)
# An expert sees only a share of the tokens, so trying as many would take most of the time.
EXPERT_CLIPS = (-0.1, 0.25, 0.65)
# The row scale leaves a group this many steps to grow by, as it absorbs errors.
SPARE_STEPS = 1.5


def order_by_group(costs: Tensor, size: int) -> Tensor:
    """An order of the columns [experts, columns] that keeps each group together.

    Costly groups come first, and so do the costly columns of each, since most columns are then left
    to make up for their errors. A short group stays last.
    """
    columns = costs.shape[1]
    padded = torch.nn.functional.pad(costs, (0, -columns % size), value=-torch.inf)
    # Statistics that have overflowed must still give an order, with the padding at its end.
    padded[:, :columns].nan_to_num_(nan=0, posinf=0, neginf=0)
    grouped = padded.unflatten(1, (-1, size))
    groups = grouped.sum(-1).argsort(descending=True, stable=True)
    within = take(grouped.argsort(descending=True, stable=True), groups)
    return (groups.unsqueeze(-1) * size + within).flatten(1)[:, :columns]


def round_by_group(
    target: Tensor,
    factor: Tensor,
    order: Tensor,
    fmt: Format,
    clips: tuple[float, ...],
    backend: str,
) -> tuple[Tensor, StackedGrid]:
    """The values for `target` [experts, columns, rows], and their grid."""
    size, coupling, errors = fmt.group_size, couplings(factor), take(target, order)
    row_scale = _row_scale(target, fmt)
    scales, zeros = target.new_empty(2, len(target), -(-target.shape[1] // size), target.shape[2])
    grid, values = StackedGrid(scales, zeros, fmt, row_scale), torch.empty_like(target)
    ends = target.new_tensor(list(itertools.product(clips, clips))).T.unsqueeze(-1)
    for group, first in enumerate(range(0, order.shape[1], size)):
        columns = slice(first, first + size)
        within, own = coupling[:, columns, columns], errors[:, columns]
        identity = torch.eye(within.shape[1], dtype=within.dtype, device=within.device)
        inverse = torch.linalg.solve_triangular(within, identity, upper=False)
        # These weights would make up for the earlier groups best, if they needed no rounding.
        wanted = torch.baddbmm(own, inverse, coupling[:, columns, :first] @ errors[:, :first])
        own_factor = factor[:, columns, columns]
        codes, scale, zero = _best_grid(wanted, own_factor, inverse, grid, ends, backend)
        own.addcmul_(zero - codes, scale)
        values[:, columns], scales[:, group, None], zeros[:, group, None] = codes, scale, zero
    places = (order[:, ::size] // size).argsort(-1)
    grid = grid._replace(scales=take(scales, places), zeros=take(zeros, places))
    return take(values, order.argsort(-1)), grid


def _extremes(group: Tensor) -> tuple[Tensor, Tensor]:
    """A group's range, with 0 in it, as a compact zero cannot lie outside the grid."""
    return group.amin(1, keepdim=True).clamp_(max=0), group.amax(1, keepdim=True).clamp_(min=0)


def _row_scale(target: Tensor, fmt: Format) -> Tensor:
    ranges = [high - low for low, high in map(_extremes, target.split(fmt.group_size, 1))]
    top = fmt.value_range[1]
    largest = torch.stack(ranges).amax(0) * ((1 + SPARE_STEPS / top) / top)
    return (largest / compact.LARGEST_BYTE).clamp_(min=SMALLEST_ROW_SCALE).bfloat16().float()


def _best_grid(
    wanted: Tensor, factor: Tensor, inverse: Tensor, grid: StackedGrid, ends: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """One group's values [experts, size, rows], and its scale and zero [experts, 1, rows]."""
    scales, zeros = _candidates(wanted, grid, ends)
    steps = torch.addcdiv(zeros.unsqueeze(1), wanted.unsqueeze(2), scales.unsqueeze(1))
    flat = steps.flatten(2)
    values = sweep(flat, flat, -inverse, grid.format, backend).view_as(steps)
    loss, misfit = _measure(steps, wanted, factor, scales, zeros)
    scales, zeros, saved = refit(grid, scales, zeros, misfit)
    best = loss.sub_(saved).min(1, keepdim=True).indices
    chosen = values.gather(2, best.unsqueeze(1).expand(-1, values.shape[1], -1, -1))
    return chosen.squeeze(2), scales.gather(1, best), zeros.gather(1, best)


def _candidates(wanted: Tensor, grid: StackedGrid, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and zeros to try, as [experts, candidates, rows]."""
    assert grid.row_scale is not None
    top, (low, high) = grid.format.value_range[1], _extremes(wanted)
    step = (high - low) / (top + ends.sum(0))
    # Beside a far larger group a scale has few multiples to choose from, and must not fall short.
    scales = grid.storable_scales((step / grid.row_scale).ceil_().mul_(grid.row_scale))
    middle = low + (ends[0] + top / 2) * step
    return scales, grid.storable_zeros(top / 2 - middle / scales)


def _measure(
    remainders: Tensor, wanted: Tensor, factor: Tensor, scales: Tensor, zeros: Tensor
) -> tuple[Tensor, Misfit]:
    """Each candidate's loss and misfit, from what rounding left [experts, size, candidates, rows].

    With R the group's factor, R' e is the remainders times the scale and R's diagonal, and the
    codes follow from e and `wanted`. So no candidate needs a product with R. This overwrites the
    remainders.
    """
    diagonal = factor.diagonal(dim1=1, dim2=2).unsqueeze(1)
    ones, weights = factor.sum(1, keepdim=True), factor.mT @ wanted
    total = ones.square().sum(2, keepdim=True)
    mean = ones @ weights / total
    weights -= ones.mT * mean
    offset = ((ones * diagonal) @ remainders.flatten(2)).view_as(scales) * scales
    along = torch.zeros_like(scales)
    for remainder, weight in zip(
        remainders.unbind(1), (weights * diagonal.mT).split(1, 1), strict=True
    ):
        along.addcmul_(remainder, weight)
    along *= scales
    loss = (diagonal.square() @ remainders.square_().flatten(2)).view_as(scales) * scales.square()
    mean_error = offset / total
    across = loss - offset * mean_error
    return loss, Misfit(
        centre=zeros + (mean - mean_error) / scales,
        slope=(along - across) / scales,
        variance=(weights.square().sum(1, keepdim=True) - 2 * along + across) / scales.square(),
        offset=offset,
        total=total,
    )
