"""The settings that make Triton compile a separate kernel for attention over a quantized cache,
and small test inputs that reach that same kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..blocks import Scoring
from ..formats.cache_codes import CodedSpan
from ..selfcheck import sample_arguments

QUERIES = 16  # the queries in a tile; matrix units take no fewer


class AttentionSettings(NamedTuple):
    bits: int = 4
    key_size: int = 64
    value_size: int = 64
    mask_dtype: torch.dtype | None = None
    has_soft_cap: bool = False
    sinks_dtype: torch.dtype | None = None


def attention_settings(query: Tensor, coded: CodedSpan, *rest: Any) -> AttentionSettings:
    _, _, mask, _, (_, soft_cap, sinks) = rest
    mask_dtype, sinks_dtype = (None if each is None else each.dtype for each in (mask, sinks))
    return AttentionSettings(*coded.layout[:3], mask_dtype, soft_cap is not None, sinks_dtype)


def small_attention_arguments(dtype: torch.dtype, settings: AttentionSettings) -> tuple[Any, ...]:
    """Seeded CPU arguments with two tiles of queries, the last one partial."""
    mask_dtype, sinks_dtype = settings.mask_dtype, settings.sinks_dtype
    *cache, mask, is_causal, (scale, soft_cap, sinks) = sample_arguments(
        "coded_attention",
        None,
        dtype,
        QUERIES // 2 + 1,
        bits=settings.bits,
        key_size=settings.key_size,
        value_size=settings.value_size,
        mask=mask_dtype and ("boolean" if mask_dtype is torch.bool else "float"),
        soft_cap=2.0 if settings.has_soft_cap else None,
        has_sinks=sinks_dtype is not None,
    )
    if mask_dtype is not None and mask_dtype.is_floating_point:
        mask = mask.to(mask_dtype).masked_fill(mask < 0, torch.finfo(mask_dtype).min)
    sinks = None if sinks_dtype is None else sinks.to(sinks_dtype)
    return *cache, mask, is_causal, Scoring(scale, soft_cap, sinks)
