"""The settings that make Triton compile a separate kernel, and small test inputs that reach that
same kernel."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import PER_ROW, Format, Layout, PackedWeight
from ..formats.elements import FP6_E3M2, Element
from ..implementation import Request
from ..samples import Sampler
from ..selfcheck import sample_arguments
from .attention_variants import AttentionSettings, attention_settings, small_attention_arguments
from .code import group_capacity
from .gradient_codec_variants import READ_GROUP_SETTINGS, CodecSettings, small_group_arguments
from .tiles import TilePlan


class BlockSettings(NamedTuple):
    down: str  # the layout's key
    gate: str


class MxSettings(NamedTuple):
    element: Element
    mode: str


class GroupedSettings(NamedTuple):
    act_type: int = 0
    cumulative: bool = True
    capacity: int = 32
    scale_dtype: torch.dtype = torch.float32
    has_row_scale: bool = True
    has_bias: bool = False
    is_transposed: bool = True
    ragged_columns: bool = False
    ragged_outputs: bool = False


class FitSettings(NamedTuple):
    is_float: bool = False
    symmetric: bool = False
    whole_zeros: bool = False


Settings = (
    BlockSettings
    | MxSettings
    | GroupedSettings
    | CodecSettings
    | FitSettings
    | AttentionSettings
    | None
)


def _fit_settings(groups: Tensor, importance: Tensor, fmt: Format, *rest: Any) -> Settings:
    return FitSettings(fmt.element.is_float, fmt.symmetric, rest[-1] and not fmt.symmetric)


def _block_settings(x: Tensor, up: PackedWeight, down: PackedWeight, *rest: Any) -> Settings:
    return BlockSettings(down.layout.key, rest[-1])


def _grouped_settings(x: Tensor, weight: Tensor, scale: Tensor, *rest: Any) -> Settings:
    _, row_scale, bias, _, cumulative, _, act_type = rest
    experts, columns, outputs = weight.shape
    return GroupedSettings(
        *(act_type, cumulative, group_capacity(experts), scale.dtype, row_scale is not None),
        *(bias is not None, weight.stride(1) == 1, columns % 16 > 0, outputs % 16 > 0),
    )


# These operators show their settings only in their arguments.
READ_SETTINGS: dict[str, Callable[..., Settings]] = {
    "experts_block": _block_settings,
    "quant_gmm": _grouped_settings,
    "fit_grids": _fit_settings,
    "coded_attention": attention_settings,
    "mx_quant_dequant": lambda x, element, mode: MxSettings(element, mode),
    "mx_dequant": lambda packed, scale, dtype, element: MxSettings(element, ""),
    **READ_GROUP_SETTINGS,
}


def usual_settings(request: Request) -> Settings:
    """Typical settings, with which a request is checked before any call has shown its own."""
    layout = request.layout
    if layout is None and request.op == "quant_gmm":
        return GroupedSettings()
    if request.op == "fit_grids":
        return FitSettings()
    if request.op == "round_columns":
        return None
    if request.op == "coded_attention":
        return AttentionSettings()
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


def _step(plan: TilePlan) -> int:
    """A number that divides a test's columns if and only if it divides the real ones.

    `few_rows` is compiled separately for rows that are a whole number of its steps.
    """
    return plan.columns if plan.kernel == "few_rows" else 1


def small_layout(layout: Layout, least_columns: int, step: int = 1) -> Layout:
    group_size = layout.format.group_size
    period = math.lcm(64, step, 1 if group_size == PER_ROW else 4 * group_size)
    return replace(
        layout,
        rows=_shorten(layout.rows, 128, 32),
        columns=_shorten(layout.columns, least_columns, period),
        experts=layout.experts and min(layout.experts, 3),
    )


def variant_key(request: Request, plan: TilePlan, settings: Settings) -> Hashable:
    """Equal for requests that run the same compiled code, such as most layers of one model."""
    layout = request.layout
    shape = layout and (
        small_layout(layout, 512).key,
        layout.columns % _step(plan) == 0,
        group_capacity(layout.experts or 1),
    )
    return request.op, request.device, request.dtype, shape, plan, settings


def small_arguments(request: Request, plan: TilePlan, settings: Settings) -> tuple[Any, ...]:
    """Seeded CPU arguments with several tiles along each axis, the last one partial."""
    op, rows, layout, dtype = request.op, plan.rows + 3, request.layout, request.dtype
    if isinstance(settings, CodecSettings):
        return small_group_arguments(op, dtype, settings)
    if isinstance(settings, AttentionSettings):
        return small_attention_arguments(dtype, settings)
    if isinstance(settings, FitSettings):
        weights = "fp6_e3m2" if settings.is_float else "int4"
        flags = {"symmetric": settings.symmetric, "whole_zeros": settings.whole_zeros}
        return sample_arguments(op, None, dtype, rows, weights=weights, **flags)
    if isinstance(settings, MxSettings):
        mode = {"mode": settings.mode} if op == "mx_quant_dequant" else {}
        return sample_arguments(op, None, dtype, 40, element=settings.element, **mode)
    if isinstance(settings, GroupedSettings):
        keywords = settings._asdict()
        del keywords["capacity"]
        keywords["columns"] = 528 + keywords.pop("ragged_columns")
        keywords["outputs"] = 144 + keywords.pop("ragged_outputs")
        return sample_arguments(op, None, dtype, rows, **keywords)
    if op == "round_columns":
        return sample_arguments(op, None, dtype, rows)
    assert layout is not None
    if settings is None:
        small = small_layout(layout, max(512, plan.columns * plan.parts), _step(plan))
        return sample_arguments(op, small, dtype, rows)
    down = small_layout(Layout.from_key(settings.down), 512)
    up, make = replace(small_layout(layout, 512), rows=2 * down.columns), Sampler(dtype, rows)
    return (
        *(make.normal(rows, up.columns) / 16, make.weight(up), make.weight(down)),
        *(make.integers(0, up.shape[0], rows, 2), make.normal(rows, 2), settings.gate),
    )
