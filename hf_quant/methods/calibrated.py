"""The codes and scales that best keep a layer's outputs, given statistics of its inputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format, Layout, PackedWeight

from ..config.recipe import Recipe
from . import gptq, quantize_weight
from .gptq import StackedGrid
from .grid import Columns, Grid, store
from .precision import as_stored
from .search import Search, column_hints

PASSES = 2
CPU_CHUNK, DEVICE_CHUNK = 1 << 24, 1 << 26  # the most weights that are solved at once


class Moments(NamedTuple):
    """What is known of the inputs x of each of some experts."""

    gram: Tensor  # the sum of x x' [experts, columns, columns]
    tokens: Tensor  # the number of distinct inputs [experts]
    pooled: Tensor | None = None  # the mean of x x' for all tokens, where experts share an input


class Calibrated(NamedTuple):
    weight: PackedWeight
    failures: list[int]  # the matrices whose statistics were unusable, as after an overflow


@torch.no_grad()
def calibrate_weight(
    name: str, weight: Tensor, layout: Layout, recipe: Recipe, moments: Callable[[slice], Moments]
) -> Calibrated:
    """Start from `quantize_weight`, and replace each matrix that the data can improve."""
    packed = quantize_weight(name, weight, layout, recipe)
    matrices = weight if layout.experts else weight.unsqueeze(0)
    single = replace(packed.layout, experts=None)
    search = Search(recipe.portable, recipe.backend, thorough=True)
    chunk = CPU_CHUNK if weight.is_cpu else DEVICE_CHUNK
    step = max(1, chunk // (layout.columns * (layout.rows + layout.columns)))
    failures = []
    for first in range(0, len(matrices), step):
        some = slice(first, first + step)
        problem, is_solvable = _pose(matrices[some], moments(some))
        experts = [first + index for index, usable in enumerate(is_solvable) if usable]
        failures += [first + index for index, usable in enumerate(is_solvable) if not usable]
        solutions = _solve(problem, single, search, chunk) if experts else []
        for index, (solved, grid) in enumerate(solutions):
            calibrated = store(solved.unsqueeze(0), [grid], single, search)
            searched = packed.expert(experts[index]) if layout.experts else packed
            if problem.loss(index, calibrated) < problem.loss(index, searched):
                for old, new in zip(searched.tensors, calibrated.tensors, strict=True):
                    if old is not None and new is not None:
                        old.copy_(new)
    return Calibrated(packed, failures)


class Problem(NamedTuple):
    """The task of lowering e' gram e for the error e of each row, for each of some experts."""

    target: Tensor  # [experts, columns, rows]
    gram: Tensor
    spread: Tensor  # each column's size, from `column_hints`
    order: Tensor  # the order in which columns are rounded
    factor: Tensor  # `gptq.upper_factor` of the Gram matrix in that order

    def loss(self, expert: int, weight: PackedWeight) -> Tensor:
        error = weight.decode().T - self.target[expert]
        return (self.gram[expert] @ error).mul_(error).sum()


def _pose(matrices: Tensor, moments: Moments) -> tuple[Problem, list[bool]]:
    """The problem for the experts whose statistics are usable, and for each whether it is one."""
    moments = Moments._make(None if each is None else each.to(matrices.device) for each in moments)
    spread, importance = map(torch.stack, zip(*map(column_hints, matrices), strict=True))
    gram = _regularized(moments, importance / spread.clamp(min=0.25) ** 2)
    order = (gram.diagonal(dim1=1, dim2=2) * spread**2).argsort(descending=True, stable=True)
    factor, usable = gptq.upper_factor(gptq.reorder(gram, order))
    weight = matrices.mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    problem = Problem(weight, gram, spread, order, factor)
    if not usable.all():
        problem = Problem._make(each[usable] for each in problem)
    return problem, usable.tolist()


def _regularized(moments: Moments, assumed: Tensor) -> Tensor:
    """The Gram matrix, damped and scaled to a mean diagonal of 1.

    The fewer tokens an expert had, the more weight goes to the other experts' tokens, and to
    `assumed`, which is the search's guess at each column's cost.
    """
    columns, count = assumed.shape[1], moments.tokens
    gram = moments.gram.clone()
    if moments.pooled is not None:
        gram.add_(moments.pooled, alpha=columns / 4)
        count = count + columns / 4
    diagonal = gram.diagonal(dim1=1, dim2=2)
    typical = diagonal.masked_fill(diagonal <= 0, torch.nan).nanmedian(-1).values.nan_to_num_(1)
    count = count.clamp(min=1)[:, None]
    diagonal += (0.03 + 32 / count) * typical[:, None] * assumed
    diagonal *= 1.03 + columns / count / 2
    return gram.div_(diagonal.mean(-1)[:, None, None])


def _solve(
    problem: Problem, layout: Layout, search: Search, chunk: int
) -> list[tuple[Tensor, Grid]]:
    """For each expert, a matrix [rows, columns] that lies on a grid, and that grid."""
    target, gram, spread, order, factor = problem
    fmt = layout.format
    cost = gptq.take(factor.diagonal(dim1=1, dim2=2) ** 2, order.argsort())
    scale = spread.half().float() if fmt.column_scale else torch.ones_like(spread)
    columns = [
        Columns(own if fmt.column_scale else None, importance / importance.mean())
        for own, importance in zip(scale, cost * scale**2, strict=True)
    ]
    grids = [search.fit(each.T, layout, own) for each, own in zip(target, columns, strict=True)]
    scales = torch.stack([grid.scales.T for grid in grids])
    zeros = torch.zeros_like(scales)
    if not fmt.symmetric:
        zeros = torch.stack([grid.zeros.T for grid in grids if grid.zeros is not None])
    gram = gram * scale[:, :, None] * scale[:, None, :]
    factor = factor * gptq.take(scale, order)[:, :, None]
    solved = torch.empty_like(target)
    step = max(1, chunk // target.shape[:2].numel())
    for rows in (slice(first, first + step) for first in range(0, layout.rows, step)):
        wanted = target[..., rows] / scale[:, :, None]
        own = _as_stored(StackedGrid(scales[..., rows], zeros[..., rows], layout.group_size), fmt)
        values = gptq.round_in_order(wanted, factor, order, own, fmt)
        for _ in range(PASSES):
            if not fmt.is_mx:
                free_zeros = not (fmt.symmetric or search.portable)
                own = _as_stored(gptq.refit(wanted, values, gram, own, free_zeros), fmt)
            values = gptq.round_again(wanted, values, gram, order, own, fmt)
        scales[..., rows], zeros[..., rows] = own.scales, own.zeros
        solved[..., rows] = own.decode(values).mul_(scale[:, :, None])
    return [
        (matrix.T, Grid(own_scales.T, None if fmt.symmetric else own_zeros.T, own.scale))
        for matrix, own_scales, own_zeros, own in zip(solved, scales, zeros, columns, strict=True)
    ]


def _as_stored(grid: StackedGrid, fmt: Format) -> StackedGrid:
    scales, zeros = as_stored(grid.scales.mT, grid.zeros.mT, fmt)
    return StackedGrid(scales.mT.contiguous(), zeros.mT.contiguous(), grid.group_size)
