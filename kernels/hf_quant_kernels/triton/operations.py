"""The kernel for each request, given its plan. `../operations.py` gives the signatures."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from ..formats import Layout, PackedWeight
from ..formats.elements import Element
from ..formats.microscaling import BLOCK_SIZE
from ..gates import GATE_NAMES
from ..implementation import Kernel, Request
from .attention_variants import AttentionSettings
from .code import Code
from .coded_attention import build_attention
from .device import floats, integer, microscaling
from .fit import build_fit
from .gradient_codec import build_groups
from .gradient_codec_variants import CodecSettings
from .launch import Launcher, ceil_div
from .products import (
    FewRows,
    PartAdder,
    Routed,
    RowRouter,
    grouped_tiles,
    make_product,
    tile_launcher,
)
from .rounding import build_rounding
from .tiles import Card, TilePlan, card_of, plan_for
from .variants import BlockSettings, FitSettings, GroupedSettings, MxSettings, Settings

SLAB_WEIGHTS = 1 << 27  # decode-then-dense holds no more than this many floats at once
MX_BLOCKS = 64


def build(request: Request, plan: TilePlan, settings: Settings = None) -> Kernel:
    op, device, layout = request.op, request.device, request.layout
    if isinstance(settings, GroupedSettings):
        return _quant_gmm(device, plan, settings)
    if isinstance(settings, CodecSettings):
        return build_groups(request, settings, card_of(device))
    if isinstance(settings, AttentionSettings):
        return build_attention(request, settings, card_of(device))
    if isinstance(settings, FitSettings):
        return build_fit(device, settings)
    if op == "round_columns":
        return build_rounding(device)
    if isinstance(settings, MxSettings):
        return (_mx_dequant if op == "mx_dequant" else _mx_quant_dequant)(device, settings)
    assert layout is not None
    if isinstance(settings, BlockSettings):
        return _experts_block(request, plan, settings)
    if op in ("dequantize", "embedding"):
        expand = _expander(device, layout)
        return expand if op == "embedding" else functools.partial(expand, None)
    if plan.kernel == "dense":
        dense = (_dense_gradient if op == "input_gradient" else _dense_linear)(device, layout)
        return (lambda x, *rest: dense(x.float(), *rest).to(x.dtype)) if plan.in_float32 else dense
    if op == "input_gradient":
        return _input_gradient(device, layout, plan)
    if plan.kernel == "few_rows":
        return FewRows(device, layout, plan, request.dtype)
    product = make_product(device, layout, request.dtype, plan)
    if op == "experts":
        return lambda x, weight, ids, bias: product(x, weight, ids, bias, x.dtype)
    return lambda x, weight, bias: product(x, weight, None, bias, x.dtype)


def expert_parts(request: Request, plan: TilePlan, settings: BlockSettings, card: Card) -> Kernel:
    """`(x, up, down, ids [T, k]) -> [T, k, width]`: an experts block before its weighted sum.

    Results stay in float32 between the stages, as float16 could overflow before the routing
    weights have scaled them down.
    """
    device, dtype, down_layout = request.device, request.dtype, Layout.from_key(settings.down)
    assert request.layout is not None
    down_plan = plan_for(replace(request, op="experts", layout=down_layout), card)
    project_up = make_product(device, request.layout, dtype, plan, settings.gate)
    project_down = make_product(device, down_layout, dtype, down_plan)

    def run(x: Tensor, up: PackedWeight, down: PackedWeight, ids: Tensor) -> Tensor:
        flat = ids.view(-1)
        routed: Routed | None = project_up.route(flat, len(flat), up.layout.shape[0])
        hidden = project_up(x, up, flat, None, torch.float32, routed)
        if (down_plan.route, down_plan.rows) != (plan.route, plan.rows):
            routed = None
        return project_down(hidden, down, flat, None, torch.float32, routed).view(*ids.shape, -1)

    return run


def _experts_block(request: Request, plan: TilePlan, settings: BlockSettings) -> Kernel:
    parts = expert_parts(request, plan, settings, card_of(request.device))
    add = PartAdder(request.device)

    def run(
        x: Tensor, up: PackedWeight, down: PackedWeight, ids: Tensor, routing: Tensor, gate: str
    ) -> Tensor:
        return add(parts(x, up, down, ids), x.dtype, routing, ids.view(-1), up.layout.shape[0])

    return run


def _expander(device: torch.device, layout: Layout) -> Kernel:
    # With a row scale, 32 rows would spill.
    tile_rows, tile_columns = 16 if layout.format.row_scale_bytes else 32, 256
    launch = Launcher(
        floats.expand,
        device,
        CODE=Code.of(layout),
        ROWS=tile_rows,
        COLUMNS=tile_columns,
    )

    def run(
        ids: Tensor | None, weight: PackedWeight, dtype: torch.dtype, factors: Tensor | None = None
    ) -> Tensor:
        layout = weight.layout
        shape = layout.shape if ids is None else (ids.shape[0], layout.columns)
        out = weight.qweight.new_empty(shape, dtype=dtype)
        tiles = ceil_div(shape[-2], tile_rows) * ceil_div(layout.columns, tile_columns)
        launch(
            (tiles * (layout.experts or 1), 1),
            *(*weight[1:], ids, out, factors, shape[-2], layout.rows),
            *(layout.columns, layout.words, layout.groups),
        )
        return out

    return run


def _slabs(weight: PackedWeight) -> list[tuple[slice, PackedWeight]]:
    layout = weight.layout
    step = max(256, SLAB_WEIGHTS // layout.columns // 256 * 256)
    if step >= layout.rows:
        return [(slice(None), weight)]
    slices = [slice(start, start + step) for start in range(0, layout.rows, step)]
    return [(rows, weight.select_rows(rows)) for rows in slices]


def _row_factors(weight: PackedWeight, dtype: torch.dtype) -> Tensor | None:
    """Room for the factors that decoding takes out of compact rows, to fit them into float16."""
    if dtype != torch.float16 or not weight.layout.format.is_compact:
        return None
    return weight.qweight.new_empty(weight.layout.rows, dtype=torch.float32)


def _dense_linear(device: torch.device, layout: Layout) -> Kernel:
    expand = _expander(device, layout)

    def run(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        out = x.new_empty((x.shape[0], weight.layout.rows))
        for rows, slab in _slabs(weight):
            factors, part = _row_factors(slab, x.dtype), out[:, rows]
            dense = expand(None, slab, x.dtype, factors).T
            added = None if bias is None else bias.detach()[rows].to(x.dtype)
            if factors is not None:
                torch.mm(x.detach(), dense, out=part)
                if added is None:
                    part.mul_(factors)
                else:
                    torch.addcmul(added, part, factors, out=part)
            elif added is None:
                torch.mm(x.detach(), dense, out=part)
            else:
                torch.addmm(added, x.detach(), dense, out=part)
        return out

    return run


def _dense_gradient(device: torch.device, layout: Layout) -> Kernel:
    expand = _expander(device, layout)

    def product(grad: Tensor, slab: PackedWeight) -> Tensor:
        factors = _row_factors(slab, grad.dtype)
        dense = expand(None, slab, grad.dtype, factors)
        return (grad if factors is None else grad.clone().mul_(factors)) @ dense

    def run(grad: Tensor, weight: PackedWeight, ids: None) -> Tensor:
        parts = (product(grad[:, rows], slab) for rows, slab in _slabs(weight))
        total = next(parts)
        for part in parts:
            total = total.float().add_(part)
        return total.to(grad.dtype)

    return run


def _input_gradient(device: torch.device, layout: Layout, plan: TilePlan) -> Kernel:
    route = RowRouter(device, plan, layout)
    launch = tile_launcher(
        floats.input_gradient, device, plan, CODE=Code.of(layout), **route.constants
    )

    def run(grad: Tensor, weight: PackedWeight, ids: Tensor | None) -> Tensor:
        layout, rows, experts = weight.layout, grad.shape[0], weight.layout.experts or 1
        routes, order, row_tiles = route(ids, rows, experts)
        out = grad.new_empty((rows, layout.columns))
        launch(
            (row_tiles * ceil_div(layout.columns, plan.columns), 1),
            *(grad, *weight[1:], routes, order, out, experts, rows, row_tiles, layout.rows),
            *(layout.columns, layout.words, layout.groups, ceil_div(layout.rows, plan.outputs)),
        )
        return out

    return run


def _quant_gmm(device: torch.device, plan: TilePlan, settings: GroupedSettings) -> Kernel:
    launch = tile_launcher(
        integer.grouped_matmul,
        device,
        plan,
        fuse=False,
        GATE=GATE_NAMES[settings.act_type],
        ROUTE="ends" if settings.cumulative else "counts",
        GROUPS=settings.capacity,
    )

    def run(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        offset: Tensor | None,
        per_token_scale: Tensor | None,
        bias: Tensor | None,
        group_list: Tensor,
        cumulative: bool,
        output_dtype: torch.dtype,
        act_type: int,
    ) -> Tensor:
        rows, (experts, columns, outputs) = x.shape[0], weight.shape
        out = x.new_empty((rows, outputs), dtype=output_dtype)
        row_tiles = grouped_tiles(rows, experts, plan.rows)
        launch(
            (row_tiles * ceil_div(outputs, plan.outputs), 1),
            *(x, weight, scale, per_token_scale, bias, group_list, None, out),
            *((scale, 0) if offset is None else (offset, 1)),
            *(experts, 1, rows, row_tiles, outputs, columns, *weight.stride()),
            ceil_div(columns, plan.columns),
        )
        return out

    return run


def _mx_launcher(function: object, device: torch.device, settings: MxSettings) -> Launcher:
    element = settings.element
    return Launcher(
        function,
        device,
        fuse=False,
        BITS=element.bits,
        MANTISSA_BITS=element.mantissa_bits,
        EXPONENT_BIAS=element.exponent_bias,
        TOP_EXPONENT=int(math.log2(element.largest)),
        LARGEST=element.largest,
        EVEN=settings.mode == "even",
        BLOCKS=MX_BLOCKS,
    )


def _mx_quant_dequant(device: torch.device, settings: MxSettings) -> Kernel:
    launch = _mx_launcher(microscaling.quant_dequant, device, settings)

    def run(x: Tensor, element: Element, mode: str) -> Tensor:
        out, blocks = torch.empty_like(x), x.shape[0] * ceil_div(x.shape[1], BLOCK_SIZE)
        launch((ceil_div(blocks, MX_BLOCKS), 1), x, out, blocks, x.shape[1])
        return out

    return run


def _mx_dequant(device: torch.device, settings: MxSettings) -> Kernel:
    launch = _mx_launcher(microscaling.dequant, device, settings)

    def run(packed: Tensor, scale: Tensor, dtype: torch.dtype, element: Element) -> Tensor:
        out = packed.new_empty((scale.shape[0], scale.shape[1] * BLOCK_SIZE), dtype=dtype)
        blocks = scale.numel()
        launch((ceil_div(blocks, MX_BLOCKS), 1), packed, scale, out, blocks)
        return out

    return run
