"""Launches a fused layer's attention, and names the arguments that change from token to token."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...blocks import CacheSpan, Heads, Positions, Scoring, StaticSpan
from ...implementation import Request, require
from ..code import tile_for
from ..device import attention, coded_attention, rotary
from ..launch import ceil_div, float_bits, shared_launcher
from ..tiles import Card
from .code import HeadsCode, weight_of

LARGEST_HEAD = 256  # a larger one would not fit in registers
# A few queries would leave most of a GPU idle, so the cache is cut into enough parts to give each
# processor this many programs. The new tokens are one more part.
PROGRAMS_PER_PROCESSOR = 2
MOST_PARTS = 32


class Cached(NamedTuple):
    """One layer's cache, in the order of `attend_and_append`'s arguments."""

    keys: Tensor
    values: Tensor
    position: Tensor | None
    capacity: int
    first: int
    end: int

    @classmethod
    def of(cls, span: CacheSpan | StaticSpan) -> "Cached":
        if isinstance(span, StaticSpan):
            capacity = span.keys.shape[2]
            return cls(*span, capacity, 0, capacity)
        keys, values, _, capacity = span.buffer
        return cls(keys, values, None, capacity, span.first, span.end)


class Place(NamedTuple):
    """`blocks.Positions` as a kernel takes them, with the strides of sequences and tokens."""

    cos: Tensor
    sin: Tensor
    mask: Tensor | None
    cos_batch: int
    cos_token: int
    sin_batch: int
    sin_token: int
    mask_batch: int
    mask_token: int
    is_causal: int

    @classmethod
    def of(cls, positions: Positions) -> "Place":
        cos, sin, mask, is_causal = positions
        strides = *_strides(cos, 0, 1), *_strides(sin, 0, 1), *_strides(mask, 0, 2)
        require(max(strides) < 1 << 31, "a stride does not fit in 31 bits")
        if mask is not None and mask.dtype is torch.bool:
            mask = mask.view(torch.uint8)
        return cls(cos, sin, mask, *strides, int(is_causal))

    @property
    def variant(self) -> tuple[object, ...]:
        """What a kernel is compiled for."""
        mask = self.mask
        return (
            self.cos.dtype,
            self.sin.dtype,
            self.cos.shape[2],
            None if mask is None else mask.dtype,
        )


def _strides(tensor: Tensor | None, first: int, second: int) -> tuple[int, int]:
    """The strides of two axes. An axis of size 1 gets a stride of 0, which broadcasts it."""
    if tensor is None:
        return 0, 0
    shape, strides = tensor.shape, tensor.stride()
    return strides[first] * (shape[first] > 1), strides[second] * (shape[second] > 1)


def attend(
    request: Request,
    card: Card,
    qkv: Tensor,
    heads: Heads,
    scoring: Scoring,
    cached: Cached,
    place: Place,
) -> Tensor:
    """From float32 [batch, tokens, width] to [batch * tokens, query heads * size]."""
    (batch, tokens, _), code = qkv.shape, HeadsCode.of(heads, place.cos.shape[2])
    queries = tokens * heads.query_heads // heads.key_heads
    programs = batch * heads.key_heads * ceil_div(queries, rotary.TOKENS.value)
    parts = min(ceil_div(PROGRAMS_PER_PROCESSOR * card.processors, programs) + 1, MOST_PARTS)
    rows = batch * tokens * heads.query_heads
    sums, totals = (qkv.new_empty((rows, parts, size)) for size in (heads.size, 2))
    mask, in_float32 = place.mask, request.dtype is torch.float32 or card.family == "turing"
    # With 8 warps, each thread of an AMD GPU would have too few registers for a large head.
    is_wide = in_float32 or (code.tile > 128 and card.family != "amd")
    shared_launcher(
        attention.attend_and_append,
        request.device,
        warps=8 if is_wide else 4,
        registers=None if card.family == "amd" else 255,
        HEADS=code,
        BLOCK=32 if in_float32 else 64,
        HAS_CAP=scoring.soft_cap is not None,
        LOWEST=torch.finfo(mask.dtype).min
        if mask is not None and mask.is_floating_point()
        else None,
        IN_FLOAT32=in_float32,
    )(
        (programs, parts),
        *(qkv, weight_of(heads.query_norm), weight_of(heads.key_norm), sums, totals),
        *(*cached, *place, tokens),
        *(float_bits(scoring.scale), float_bits(scoring.soft_cap or 0)),
    )
    out = qkv.new_empty((batch * tokens, heads.query_heads * heads.size), dtype=request.dtype)
    shared_launcher(
        coded_attention.join_parts,
        request.device,
        VALUE_SIZE=heads.size,
        VALUE_TILE=tile_for(heads.size),
        PARTS=MOST_PARTS,
    )((rows, 1), sums, totals, scoring.sinks, out, heads.query_heads, parts, 1)
    return out


def rotary_append(
    request: Request, qkv: Tensor, heads: Heads, cached: Cached, place: Place
) -> Tensor:
    """The queries [batch, tokens, heads, size], for a cache whose attention has its own kernel."""
    (batch, tokens, _), code = qkv.shape, HeadsCode.of(heads, place.cos.shape[2])
    query = qkv.new_empty((batch, tokens, heads.query_heads, heads.size), dtype=request.dtype)
    shared_launcher(rotary.rotary_append, request.device, HEADS=code)(
        (batch, heads.query_heads + heads.key_heads),
        *(qkv, weight_of(heads.query_norm), weight_of(heads.key_norm), query),
        *(cached.keys, cached.values, place.cos, place.sin),
        *(place.cos_batch, place.cos_token, place.sin_batch, place.sin_token),
        *(cached.capacity, cached.end, tokens),
    )
    return query
