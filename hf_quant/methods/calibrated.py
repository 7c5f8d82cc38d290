"""The codes and scales that best keep a layer's outputs, given statistics of its inputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.formats import Layout, PackedWeight
from hf_quant_kernels.formats.weight import as_bytes

from ..config.recipe import Recipe
from . import e4m3_scales, gptq, groupwise
from .grid import Columns
from .guesses import column_hints
from .precision import as_stored
from .search import Search
from .stacked_grid import StackedGrid

PASSES = 2  # of `gptq.revisit`
CPU_CHUNK, DEVICE_CHUNK = 1 << 24, 1 << 26  # the most weights that are solved at once
# Experts are solved together up to this many weights. More would not stay in a CPU's cache.
CPU_STACK = 1 << 22


class Moments(NamedTuple):
    """What is known of the inputs x of each of some experts."""

    gram: Tensor  # the sum of x x' [experts, columns, columns]
    tokens: Tensor  # the number of distinct inputs [experts]
    pooled: Tensor | None = None  # the mean of x x' for all tokens, where experts share an input


class Calibrated(NamedTuple):
    """A weight, and those of its matrices that keep the search's numbers."""

    weight: PackedWeight
    failures: list[int]  # their statistics were unusable, as after an overflow
    unimproved: list[int]  # the search's numbers lose no more on the data


@torch.no_grad()
def calibrate_weight(
    weight: Tensor, searched: PackedWeight, recipe: Recipe, moments: Callable[[slice], Moments]
) -> Calibrated:
    """A copy of `searched`, in which each matrix that the data can improve is replaced."""
    packed, layout = searched.map(lambda part: part.to(weight.device, copy=True)), searched.layout
    matrices, stack = weight, packed
    if not layout.experts:
        matrices, stack = weight[None], packed.map(lambda x: x[None], replace(layout, experts=1))
    at_once = CPU_STACK if weight.is_cpu else DEVICE_CHUNK
    step = max(1, at_once // (layout.columns * (layout.rows + layout.columns)))
    result = Calibrated(packed, [], [])
    for first in range(0, len(matrices), step):
        some, experts = slice(first, first + step), range(len(matrices))[first : first + step]
        own = stack.map(lambda part: part[some], replace(layout, experts=len(experts)))  # noqa: B023
        problem, is_solvable = _pose(matrices[some], own, moments(some))
        solvable = [each for each, usable in zip(experts, is_solvable, strict=True) if usable]
        result.failures.extend(each for each in experts if each not in solvable)
        if not solvable:
            continue
        solved = _solve(problem, layout, recipe)
        for index, expert in enumerate(solvable):
            before, after = stack.expert(expert), solved.expert(index)
            if not problem.saving(index, before, after) > 0:
                result.unimproved.append(expert)
                continue
            for old, new in zip(before.tensors, after.tensors, strict=True):
                if old is not None and new is not None:
                    old.copy_(new)
    return result


class Problem(NamedTuple):
    """The task of lowering e' gram e for the error e of each row, for each of some experts.

    The target and the Gram matrix are those of the weight over its column scale.
    """

    target: Tensor  # [experts, columns, rows]
    gram: Tensor
    column_scale: Tensor  # ones, if the format has none
    order: Tensor  # the order in which columns are rounded
    factor: Tensor  # `gptq.upper_factor` of the Gram matrix in that order

    def saving(self, expert: int, before: PackedWeight, after: PackedWeight) -> Tensor:
        """By how much `after` loses less. As a difference of squares, that takes one product."""
        old, new = (each._replace(column_scale=None).decode() for each in (before, after))
        both = (old + new).sub_(self.target[expert].T, alpha=2)
        return (old.sub_(new) @ self.gram[expert]).mul_(both).sum()


def _pose(matrices: Tensor, searched: PackedWeight, moments: Moments) -> tuple[Problem, list[bool]]:
    """The problem for the experts whose statistics are usable, and for each whether it is one."""
    moments = Moments._make(None if each is None else each.to(matrices.device) for each in moments)
    spread, importance = map(torch.stack, zip(*map(column_hints, matrices), strict=True))
    gram = _regularized(moments, importance / spread.clamp(min=0.25) ** 2)
    costs, layout = gram.diagonal(dim1=1, dim2=2) * spread**2, searched.layout
    if layout.format.is_compact:
        order = groupwise.order_by_group(costs, layout.group_size)
    else:
        order = costs.argsort(descending=True, stable=True)
    scale = searched.float_column_scale()
    scale = torch.ones_like(spread) if scale is None else scale
    factor, usable = gptq.upper_factor(gram.mul_(scale[:, :, None]).mul_(scale[:, None]), order)
    target = scale.new_empty(matrices.mT.shape)
    for own, matrix in zip(target, matrices, strict=True):
        own.copy_(matrix.float().T)  # PyTorch transposes quickly only in two dimensions
    problem = Problem(target.div_(scale[:, :, None]), gram, scale, order, factor)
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
    if moments.pooled is None:
        # An MLP's neuron that is silent on this data may be loud on another topic, so errors must
        # not be moved there as if they were free.
        diagonal += (3 * columns / count).clamp_(max=4) * typical[:, None]
    diagonal *= 1.03 + columns / count / 2
    return gram.div_(diagonal.mean(-1)[:, None, None])


def _solve(problem: Problem, layout: Layout, recipe: Recipe) -> PackedWeight:
    """The problem's matrices, as a stack."""
    target, gram, column_scale, order, factor = problem
    fmt, size, backend = layout.format, layout.group_size, recipe.backend
    free_zeros = not (fmt.symmetric or recipe.portable)
    clips = groupwise.EXPERT_CLIPS if layout.experts else groupwise.CLIPS
    # A compact group is held once for each grid that it tries.
    width = max(layout.columns, size * len(clips) ** 2 if fmt.is_compact else 0)
    step = max(1, (CPU_CHUNK if target.is_cpu else DEVICE_CHUNK) // (len(target) * width))
    # A compact grid was picked with its codes. For experts, the percent that is left to gain is
    # not worth the time.
    passes = 0 if fmt.is_compact and layout.experts else PASSES
    solved = PackedWeight.empty(replace(layout, experts=len(target)), target.device)
    for rows in (slice(first, first + step) for first in range(0, layout.rows, step)):
        wanted = target[..., rows]
        own = replace(solved.layout, rows=wanted.shape[2])
        if fmt.is_compact:
            values, grid = groupwise.round_by_group(wanted, factor, order, fmt, clips, backend)
        else:
            grid = _search_grid(problem, rows, own, recipe)
            values = gptq.round_in_order(wanted, factor, order, grid, size, backend)
        for _ in range(passes):
            gptq.revisit(wanted, values, gram, grid, size, free_zeros, backend)
        for whole, part in zip(solved.tensors, grid.pack(values, own).tensors, strict=True):
            if whole is not None and part is not None:
                whole[:, rows] = part
    if solved.column_scale is not None:
        solved.column_scale.copy_(as_bytes(column_scale.half()))
    return solved


def _search_grid(problem: Problem, rows: slice, layout: Layout, recipe: Recipe) -> StackedGrid:
    """The search's grid for some rows, with each column's measured cost in place of its guess."""
    search, fmt = Search(recipe.portable, recipe.backend, thorough=True), layout.format
    costs = gptq.take(problem.factor.diagonal(dim1=1, dim2=2) ** 2, problem.order.argsort())
    single, grids = replace(layout, experts=None), []
    shared = None
    if fmt.is_nvfp4:
        shared = e4m3_scales.matrix_scale(problem.target, recipe.portable, recipe.peak)
    for expert, (matrix, cost) in enumerate(zip(problem.target[..., rows].mT, costs, strict=True)):
        if shared is None:
            grids.append(search.fit(matrix, single, Columns(None, cost / cost.mean())))
        else:
            grids.append(e4m3_scales.fit(matrix, single, shared[expert], cost / cost.mean()))
    scales = torch.stack([grid.scales for grid in grids])
    zeros = torch.zeros_like(scales)
    if not fmt.symmetric:
        zeros = torch.stack([grid.zeros for grid in grids if grid.zeros is not None])
    scales, zeros = as_stored(scales, zeros, fmt)
    row_scale = None if shared is None else shared.expand(-1, 1, layout.rows)
    return StackedGrid(scales.mT.contiguous(), zeros.mT.contiguous(), fmt, row_scale)
