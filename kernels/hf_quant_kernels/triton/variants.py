"""What, beside the request, selects compiled code, and small arguments that select the same."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import PER_ROW, Layout, PackedWeight
from ..formats.elements import FP6_E3M2, Element
from ..implementation import Request
from ..selfcheck import random_weight, sample_arguments
from .code import group_slots
from .gradient_codec_variants import READ_GROUP_SETTINGS, CodecSettings, small_group_arguments
from .tiles import Plan


class BlockSettings(NamedTuple):
    down: str  # the layout's key
    gate: str


class MxSettings(NamedTuple):
    element: Element
    mode: str


class GroupedSettings(NamedTuple):
    act_type: int = 0
    cumulative: bool = True
    slots: int = 32
    scale_dtype: torch.dtype = torch.float32
    has_row_scale: bool = True
    has_bias: bool = False
    is_transposed: bool = True
    ragged_columns: bool = False
    ragged_outputs: bool = False


Settings = BlockSettings | MxSettings | GroupedSettings | CodecSettings | None


def _block_settings(x: Tensor, up: PackedWeight, down: PackedWeight, *rest: Any) -> Settings:
    return BlockSettings(down.layout.key, rest[-1])


def _grouped_settings(x: Tensor, weight: Tensor, scale: Tensor, *rest: Any) -> Settings:
    _, row_scale, bias, _, cumulative, _, act_type = rest
    experts, columns, outputs = weight.shape
    return GroupedSettings(
        *(act_type, cumulative, group_slots(experts), scale.dtype, row_scale is not None),
        *(bias is not None, weight.stride(1) == 1, columns % 16 > 0, outputs % 16 > 0),
    )


# These operators show their settings only in their arguments.
READ_SETTINGS: dict[str, Callable[..., Settings]] = {
    "experts_block": _block_settings,
    "quant_gmm": _grouped_settings,
    "mx_quant_dequant": lambda x, element, mode: MxSettings(element, mode),
    "mx_dequant": lambda packed, scale, dtype, element: MxSettings(element, ""),
    **READ_GROUP_SETTINGS,
}


def usual_settings(request: Request) -> Settings:
    """The settings that stand for a request before any call is seen."""
    layout = request.layout
    if layout is None and request.op == "quant_gmm":
        return GroupedSettings()
    if request.op in READ_GROUP_SETTINGS:
        return CodecSettings()
    if layout is None:
        return MxSettings(FP6_E3M2, "" if request.op == "mx_dequant" else "even")
    if request.op == "experts_block":
        down = replace(layout, rows=layout.columns, columns=layout.rows // 2)
        return BlockSettings(down.key, "silu")
    return None


def _shorten(size: int, least: int, period: int) -> int:
    """A size just over `least` that leaves the same remainder, and so the same alignment."""
    return min(size, (least // period + 1) * period + size % period)


def small_layout(layout: Layout, least_columns: int) -> Layout:
    group_size = layout.format.group_size
    period = math.lcm(64, 1 if group_size == PER_ROW else 4 * group_size)
    return replace(
        layout,
        rows=_shorten(layout.rows, 128, 32),
        columns=_shorten(layout.columns, least_columns, period),
        experts=layout.experts and min(layout.experts, 3),
    )


def variant_key(request: Request, plan: Plan, settings: Settings) -> Hashable:
    """Equal for requests that run the same compiled code, such as most layers of one model."""
    layout = request.layout
    shape = layout and (small_layout(layout, 512).key, group_slots(layout.experts or 1))
    return request.op, request.device, request.dtype, shape, plan, settings


def small_arguments(request: Request, plan: Plan, settings: Settings) -> tuple[Any, ...]:
    """Seeded CPU arguments with several tiles along each axis, the last one partial."""
    generator = torch.Generator().manual_seed(0)
    rows, layout, dtype = plan.rows + 3, request.layout, request.dtype

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def integers(low: int, high: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, dtype=dtype, device="cpu")

    if isinstance(settings, CodecSettings):
        return small_group_arguments(request.op, dtype, settings)
    if isinstance(settings, MxSettings):
        element = settings.element
        if request.op == "mx_quant_dequant":
            return normal(40, 96).to(dtype), element, settings.mode
        packed = integers(0, 256, torch.uint8, 40, 12 * element.bits)
        return packed, integers(120, 126, torch.uint8, 40, 3), dtype, element
    if isinstance(settings, GroupedSettings):
        columns, outputs = 528 + settings.ragged_columns, 144 + settings.ragged_outputs
        weight = integers(-128, 128, torch.int8, 3, outputs, columns).mT
        counts = torch.tensor([rows, 0, 2], device="cpu")
        return (
            integers(-128, 128, torch.int8, rows + 4, columns),
            weight if settings.is_transposed else weight.contiguous(),
            (normal(3, outputs) / 4096).to(settings.scale_dtype),
            normal(3, outputs),
            normal(rows + 4) if settings.has_row_scale else None,
            integers(-65536, 65536, torch.int32, 3, outputs) if settings.has_bias else None,
            counts.cumsum(0) if settings.cumulative else counts,
            *(settings.cumulative, dtype, settings.act_type),
        )
    assert layout is not None
    if settings is None:
        small = small_layout(layout, max(512, plan.columns * plan.parts))
        return sample_arguments(request.op, small, dtype, rows)
    down = small_layout(Layout.from_key(settings.down), 512)
    up = replace(small_layout(layout, 512), rows=2 * down.columns)
    return (
        (normal(rows, up.columns) / 16).to(dtype),
        *(random_weight(up, generator), random_weight(down, generator)),
        integers(0, up.shape[0], torch.int64, rows, 2),
        *(normal(rows, 2).to(dtype), settings.gate),
    )
