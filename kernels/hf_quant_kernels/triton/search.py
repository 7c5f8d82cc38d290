"""The launches that quantize a whole stack of matrices with the default search.

Their number depends on neither the experts nor the size, and no float copy of the stack is made.
`hf_quant/methods` defines the search, supplies its numbers, and judges the result.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from ..formats import Layout, PackedWeight
from .code import Code
from .device import hints, search, store
from .device.numbers import INTERPRETED
from .fit import COLUMNS, GROUPS, on_device
from .launch import Launcher, ceil_div
from .tiles import Card

# Tiles of (rows, columns), for passes along rows and down columns. `store_codes` needs whole blocks
# of 64 columns. The interpreter's time goes by the number of programs and steps.
ALONG, DOWN = ((64, 128), (64, 128)) if INTERPRETED else ((2, 256), (32, 32))


@dataclass(frozen=True)
class SearchRules:
    """The method's numbers, which the kernels are compiled for."""

    lowest: float  # the element's range
    highest: float
    lowest_zero: float
    highest_zero: float
    whole_zeros: bool
    smallest_column_scale: float
    most_importance: float
    most_clipped_steps: float
    smallest_row_scale: float


class StackGrids(NamedTuple):
    """In float32. A symmetric format has zeros of 0, and one without a column scale has ones."""

    scales: Tensor  # [experts, rows, groups]
    zeros: Tensor
    column_scale: Tensor  # [experts, columns]


class RowNotes(NamedTuple):
    """On the CPU, each as float32 [experts, rows]. `device/store.py` explains them."""

    largest_scale: Tensor
    smallest_scale: Tensor
    searched_error: Tensor
    stored_error: Tensor


class StackSearch:
    """Each method takes a stack [experts, rows, columns] of the layout, with any strides."""

    def __init__(
        self, device: torch.device, layout: Layout, rules: SearchRules, card: Card
    ) -> None:
        self.device, self.layout, self.rules = device, layout, rules
        self.registers = None if card.family == "amd" else 255  # see `TilePlan.registers`
        # No load here relies on alignment, so all shapes of a format share their kernels.
        self.code = replace(Code.of(layout), alignment=1, grid_alignment=1)
        self.size = min(layout.group_size, layout.columns)

    def _launcher(self, function: Any, tile: tuple[int, int], fuse: bool = True) -> Launcher:
        constants: dict[str, Any] = {"CODE": self.code, "RULES": self.rules}
        constants |= {"HAS_COLUMN_SCALE": self.layout.format.column_scale}
        return Launcher(
            function,
            self.device,
            registers=self.registers,
            fuse=fuse,
            ROWS=tile[0],
            COLUMNS=tile[1],
            **constants,
        )

    def _columns(self, stack: Tensor) -> tuple[Tensor, Tensor]:
        """Each column's scale and importance."""
        (experts, rows, columns), described = stack.shape, _describe(stack)
        sizes, moments = _floats(stack, experts * rows, 2), _floats(stack, experts, 2, columns)
        self._launcher(hints.row_sizes, ALONG)(
            (ceil_div(experts * rows, ALONG[0]), 1),
            *(stack, sizes, *described, experts * rows, ceil_div(columns, ALONG[1])),
        )
        self._launcher(hints.column_moments, DOWN)(
            (experts, ceil_div(columns, DOWN[1])),
            *(stack, sizes, moments, *described, ceil_div(rows, DOWN[0])),
        )
        scale, importance = _floats(stack, experts, columns), _floats(stack, experts, columns)
        self._launcher(hints.column_hints, ALONG)(
            (ceil_div(experts * columns, ALONG[1]), 1),
            *(moments, moments.sort().values, moments.mean(-1), scale, importance),
            *(columns, experts * columns),
        )
        return scale, importance

    def fit(
        self, stack: Tensor, starts: tuple[tuple[float, float], ...], rounds: int
    ) -> StackGrids:
        column_scale, importance = self._columns(stack)
        scales, zeros = (_floats(stack, *stack.shape[:2], self.layout.groups) for _ in range(2))
        tile = _group_tile(scales.numel(), self.size)
        self._launcher(search.search_grids, tile)(
            (ceil_div(scales.numel(), tile[0]), 1),
            *(stack, column_scale, importance, on_device(starts, stack.device), scales, zeros),
            *(*_describe(stack), scales.numel(), self.layout.groups, self.size),
            *(len(starts), rounds, ceil_div(self.size, tile[1])),
        )
        return StackGrids(scales, zeros, column_scale)

    def plain_errors(self, stack: Tensor, spans: list[float]) -> Tensor:
        """The norm of each group's errors on its best plain grid. `stack` may be a few rows."""
        errors = _floats(stack, *stack.shape[:2], self.layout.groups)
        tile = _group_tile(errors.numel(), self.size)
        self._launcher(search.plain_errors, tile)(
            (ceil_div(errors.numel(), tile[0]), 1),
            *(stack, on_device(spans, stack.device), errors, *_describe(stack), errors.numel()),
            *(self.layout.groups, self.size, len(spans), ceil_div(self.size, tile[1])),
        )
        return errors

    def store(self, stack: Tensor, grids: StackGrids, packed: PackedWeight) -> RowNotes:
        """Fill in the codes of `packed`, and its scales and zeros if they are compact. Others must
        be there already. This waits for the device."""
        layout, total = self.layout, stack.shape[0] * stack.shape[1]
        notes = _floats(stack, *stack.shape[:2], len(RowNotes._fields))
        grid, stored = (ceil_div(total, ALONG[0]), 1), (packed.scales, packed.zeros, notes)
        self._launcher(store.store_grids, ALONG, fuse=False)(
            grid,
            *(grids.scales, grids.zeros, *stored),
            *(total, layout.groups, ceil_div(layout.groups, ALONG[1])),
        )
        self._launcher(store.store_codes, ALONG, fuse=False)(
            grid,
            *(stack, grids.column_scale, grids.scales, grids.zeros, packed.qweight, *stored),
            *(*_describe(stack), total, layout.groups, layout.words),
            ceil_div(layout.padded_columns, ALONG[1]),
        )
        return RowNotes(*notes.cpu().unbind(-1))


def _group_tile(groups: int, size: int) -> tuple[int, int]:
    """Groups by columns. The interpreter is quickest with one tile that just holds everything."""
    if INTERPRETED:
        return min(GROUPS, next_power_of_2(groups)), min(256, next_power_of_2(size))
    return GROUPS, COLUMNS


def _describe(stack: Tensor) -> tuple[int, ...]:
    return *stack.stride(), *stack.shape[1:]


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
