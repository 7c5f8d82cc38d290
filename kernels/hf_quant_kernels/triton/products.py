"""The launches that make up one product with a packed weight.

A `Product` is called as `(x [T, K], weight, expert_ids [S] | None, bias, dtype) -> [S, outputs]`.
An optional last argument, the result of an earlier `route`, saves sorting the same ids again.

Every class here reads all shapes from its arguments, so that the first-use check can run the same
code on a small weight. They only allocate and launch, so that `Replay` can record them.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..formats import Layout, PackedWeight
from ..formats.table import SCALE_DTYPES
from .code import Code, Feed, group_capacity
from .device import few_rows, integer, many_rows, one_row, outputs, prepare, routing
from .launch import Launcher, ceil_div
from .tiles import TilePlan

Routed = tuple[Tensor | None, Tensor | None, int]  # routes, order of the rows, number of tiles


def tile_launcher(function: object, device: torch.device, plan: TilePlan, **more: Any) -> Launcher:
    tile = {"ROWS": plan.rows, "OUTPUTS": plan.outputs, "COLUMNS": plan.columns}
    more |= {"STAGES": plan.stages, "IN_FLOAT32": plan.in_float32, **tile}
    return Launcher(function, device, plan.warps, plan.stages, plan.registers, **more)


def grouped_tiles(rows: int, experts: int, tile_rows: int) -> int:
    """The most tiles that the rows can need, however they are shared among the experts."""
    return min(rows, rows // tile_rows + experts + 1)


class RowRouter:
    """Turns expert ids into what `routing.find_rows` reads, without waiting for the device."""

    def __init__(self, device: torch.device, plan: TilePlan, layout: Layout) -> None:
        self.plan = plan
        self.sort = Launcher(routing.sort_rows, device, BLOCK=1024)
        capacity = group_capacity(layout.experts or 1) if plan.route == "counts" else 0
        self.constants = {"ROUTE": plan.route, "GROUPS": capacity}

    def __call__(self, ids: Tensor | None, rows: int, experts: int) -> Routed:
        if ids is None:
            return None, None, ceil_div(rows, self.plan.rows)
        if self.plan.route == "ids":
            return ids, None, rows
        counts, order = ids.new_empty(experts + 1), ids.new_empty(rows, dtype=torch.int32)
        self.sort((experts + 1, 1), ids, counts, order, experts, rows)
        return counts, order, grouped_tiles(rows, experts, self.plan.rows)


class Preparer:
    """Launches the pass over the activations, which pads each row to a multiple of `step`."""

    def __init__(self, device: torch.device, plan: TilePlan, feed: Feed, step: int) -> None:
        self.feed, self.step = feed, step
        self.columns, self.rows = plan.prepare_columns, max(1, 2048 // plan.prepare_columns)
        warps = 4 if self.columns <= 2048 else 8
        self.launch = Launcher(
            prepare.prepare,
            device,
            warps,
            registers=plan.registers,
            fuse=False,
            FEED=feed,
            ROWS=self.rows,
            COLUMNS=self.columns,
        )

    def __call__(
        self, x: Tensor, weight: PackedWeight, ids: Tensor | None
    ) -> tuple[Tensor, Tensor, int, int]:
        """The prepared rows, their statistics, their number and their width."""
        feed, (tokens, columns) = self.feed, x.shape
        # A token's experts share one row, unless each has its own column scale.
        ids = None if weight.column_scale is None else ids
        rows = tokens if ids is None else ids.shape[0]
        width = ceil_div(columns, self.step) * self.step
        dtype = torch.int8 if feed.is_int8 else torch.float16
        prepared = x.new_empty((rows, feed.planes * width), dtype=dtype)
        sums = width // feed.run if feed.has_sums else 0
        statistics = x.new_empty(rows * (sums + 1), dtype=torch.float32)
        self.launch(
            (ceil_div(rows, self.rows), 1),
            *(x, weight.column_scale, ids, prepared, statistics, weight.layout.experts or 1),
            *(rows // tokens, rows, columns, width, ceil_div(width, self.columns)),
        )
        return prepared, statistics, rows, width


class PartAdder:
    """Sums float32 [rows, count, outputs] over its middle axis."""

    BLOCK = 512

    def __init__(self, device: torch.device) -> None:
        self.launch = Launcher(outputs.add_parts, device, BLOCK=self.BLOCK)

    def __call__(
        self,
        parts: Tensor,
        dtype: torch.dtype,
        weights: Tensor | None = None,
        ids: Tensor | None = None,
        experts: int = 0,
    ) -> Tensor:
        rows, count, width = parts.shape
        out = parts.new_empty((rows, width), dtype=dtype)
        grid = (rows, ceil_div(width, self.BLOCK))
        self.launch(grid, parts, out, weights, ids, experts, width, count)
        return out


class OneRow:
    def __init__(
        self, device: torch.device, layout: Layout, plan: TilePlan, gate: str, dtype: torch.dtype
    ) -> None:
        self.plan, self.halves = plan, 2 if gate else 1
        self.route = RowRouter(device, plan, layout)
        constants = {"CODE": Code.of(layout), "GATE": gate, "MAY_ROUND": dtype != torch.float32}
        self.launch = tile_launcher(one_row.one_row, device, plan, **constants)

    def __call__(
        self,
        x: Tensor,
        weight: PackedWeight,
        ids: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype,
        routed: Routed | None = None,
    ) -> Tensor:
        layout, plan, tokens = weight.layout, self.plan, x.shape[0]
        rows, width = tokens if ids is None else ids.shape[0], layout.rows // self.halves
        out = x.new_empty((rows, width), dtype=dtype)
        tiles = ceil_div(layout.rows, plan.outputs)
        self.launch(
            (tiles * rows, 1),
            *(x, *weight[1:], ids, out, *_optional(bias, x), layout.experts or 1, rows // tokens),
            *(tiles, width, layout.columns, layout.words, layout.groups),
            ceil_div(layout.columns, plan.columns),
        )
        return out


class ManyRows:
    def __init__(
        self, device: torch.device, layout: Layout, plan: TilePlan, gate: str, dtype: torch.dtype
    ) -> None:
        code = Code.of(layout)
        feed = Feed.of(code, layout.format, dtype, plan.held, plan.columns)
        self.plan, self.halves = plan, 2 if gate else 1
        self.prepare = Preparer(device, plan, feed, plan.columns * plan.parts)
        self.route, self.add = RowRouter(device, plan, layout), PartAdder(device)
        constants = {"CODE": code, "FEED": feed, "GATE": gate, **self.route.constants}
        self.launch = tile_launcher(many_rows.many_rows, device, plan, **constants)

    def __call__(
        self,
        x: Tensor,
        weight: PackedWeight,
        ids: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype,
        routed: Routed | None = None,
    ) -> Tensor:
        layout, plan, experts = weight.layout, self.plan, weight.layout.experts or 1
        rows, width = (x if ids is None else ids).shape[0], layout.rows // self.halves
        prepared, statistics, prepared_rows, prepared_width = self.prepare(x, weight, ids)
        routes, order, row_tiles = routed or self.route(ids, rows, experts)
        if plan.parts == 1:
            out = x.new_empty((rows, width), dtype=dtype)
        else:
            out = x.new_empty((rows, plan.parts, width), dtype=torch.float32)
        self.launch(
            (row_tiles * ceil_div(layout.rows, plan.outputs), plan.parts),
            *(prepared, statistics, *weight[1:4], routes, order, out, *_optional(bias, x)),
            *(experts, rows // prepared_rows, rows, prepared_rows, row_tiles, width),
            *(layout.columns, prepared_width, layout.words, layout.groups),
            ceil_div(layout.columns, plan.columns * plan.parts),
        )
        return out if plan.parts == 1 else self.add(out, dtype)


class Integer:
    """W8A8, whose stored words are already the int8 weight and need no decoding."""

    def __init__(self, device: torch.device, layout: Layout, plan: TilePlan) -> None:
        self.plan, self.scale_dtype = plan, SCALE_DTYPES[layout.format.scale_dtype]
        self.prepare = Preparer(device, plan, Feed(is_int8=True), 32)
        self.route = RowRouter(device, plan, layout)
        self.launch = tile_launcher(
            integer.grouped_matmul, device, plan, fuse=False, GATE="", **self.route.constants
        )

    def __call__(
        self,
        x: Tensor,
        weight: PackedWeight,
        ids: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype,
        routed: Routed | None = None,
    ) -> Tensor:
        layout, plan, experts = weight.layout, self.plan, weight.layout.experts or 1
        rows = (x if ids is None else ids).shape[0]
        codes, row_scale, prepared_rows, width = self.prepare(x, weight, ids)
        routes, order, row_tiles = routed or self.route(ids, rows, experts)
        out = x.new_empty((rows, layout.rows), dtype=dtype)
        self.launch(
            (row_tiles * ceil_div(layout.rows, plan.outputs), 1),
            *(codes, weight.qweight.view(torch.int8), weight.scales.view(self.scale_dtype)),
            *(row_scale, None, routes, order, out, *_optional(bias, x)),
            *(experts, rows // prepared_rows, rows, row_tiles, layout.rows, width),
            *(layout.rows * width, 1, width, ceil_div(width, plan.columns)),
        )
        return out


class FewRows:
    """A Linear only, called as `(x, weight, bias)`."""

    def __init__(
        self, device: torch.device, layout: Layout, plan: TilePlan, dtype: torch.dtype
    ) -> None:
        code = Code.of(layout)
        feed = Feed.of(code, layout.format, dtype, plan.held, plan.columns // plan.warps)
        # One bfloat16 plane has the precision of bfloat16 input. float16 input takes two.
        feed = replace(feed, planes=1 if dtype == torch.bfloat16 else 2)
        self.plan = plan
        shape = {"SLICES": plan.warps, "WHOLE_STEPS": layout.columns % plan.columns == 0}
        self.launch = tile_launcher(few_rows.few_rows, device, plan, CODE=code, FEED=feed, **shape)

    def __call__(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        layout, plan, rows = weight.layout, self.plan, x.shape[0]
        out = x.new_empty((rows, layout.rows))
        self.launch(
            (ceil_div(layout.rows, plan.outputs), ceil_div(rows, plan.rows)),
            *(x, *weight.tensors, out, *_optional(bias, x), rows, layout.rows),
            *(layout.columns, layout.words, layout.groups, ceil_div(layout.columns, plan.columns)),
        )
        return out


def _optional(tensor: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """A pointer and a flag, so that layers with and without a bias share one compiled kernel."""
    return (stand_in, 0) if tensor is None else (tensor, 1)


Product = OneRow | ManyRows | Integer


def make_product(
    device: torch.device, layout: Layout, dtype: torch.dtype, plan: TilePlan, gate: str = ""
) -> Product:
    if plan.kernel == "one_row":
        return OneRow(device, layout, plan, gate, dtype)
    if plan.kernel == "integer":
        return Integer(device, layout, plan)
    return ManyRows(device, layout, plan, gate, dtype)
