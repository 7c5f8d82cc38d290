"""From a layer's joined projections to its heads: norms, the clip, and the rotary embedding.

HEADS is a `layers.code.HeadsCode`. In each function, `rows` points at the projections of 16 tokens,
`exists` says which of them to read, and `cos` and `sin` point at those tokens' angles. All are
[16, 1]. A result is float32 [16, HEADS.tile], with zeros where there is no token or channel.
"""

import triton
import triton.language as tl

from .numbers import clamp, narrow, widen

TOKENS = tl.constexpr(16)  # the most new tokens in a sequence, and the queries in a tile


@triton.jit
def _read(
    rows: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    factor: tl.tensor,
    weight: tl.tensor,
    NORM: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tensor:
    x = tl.load(rows + column, mask=inside, other=0.0)
    if weight is not None:
        x *= factor * (NORM.offset + widen(tl.load(weight + column % NORM.size, inside, other=0.0)))
    if HEADS.clip is not None:
        x = clamp(x, tl.constexpr(-HEADS.clip), tl.constexpr(HEADS.clip))
    return tl.where(inside, x, 0.0)


@triton.jit
def _turned_head(
    rows: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    NORM: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """`rows` points at the first of the queries, or of the keys."""
    channel, first = tl.arange(0, HEADS.tile)[None, :], head * HEADS.size
    inside, factor = exists & (channel < HEADS.size), 1.0
    if weight is not None:  # the norm spans this head, or all of them
        run = rows + first // NORM.size * NORM.size
        squares = tl.zeros((TOKENS, channel.shape[1]), tl.float32)
        for start in range(0, tl.constexpr(NORM.size), tl.constexpr(HEADS.size)):
            piece = tl.load(run + start + channel, mask=inside, other=0.0)
            squares += piece * piece
        factor = tl.rsqrt(tl.sum(squares, 1) / NORM.size + NORM.epsilon)[:, None]
    x = _read(rows, first + channel, inside, factor, weight, NORM, HEADS)
    if HEADS.rotated > 0:
        HALF: tl.constexpr = HEADS.rotated // 2
        turns = exists & (channel < HEADS.rotated)
        partner = (channel + HALF) % HEADS.rotated
        other = _read(rows, first + partner, turns, factor, weight, NORM, HEADS)
        x *= widen(tl.load(cos + channel, mask=turns, other=1.0))
        x += tl.where(channel < HALF, -other, other) * widen(
            tl.load(sin + channel, turns, other=0.0)
        )
    return x


@triton.jit
def read_queries(
    rows: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    NORM: tl.constexpr = HEADS.query_norm
    return _turned_head(rows, head, exists, cos, sin, weight, NORM, HEADS)


@triton.jit
def read_keys_and_values(
    rows: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    NORM: tl.constexpr = HEADS.key_norm
    rows += HEADS.query_heads * HEADS.size
    keys = _turned_head(rows, head, exists, cos, sin, weight, NORM, HEADS)
    channel = tl.arange(0, HEADS.tile)[None, :]
    column = (HEADS.key_heads + head) * HEADS.size + channel
    return keys, _read(rows, column, exists & (channel < HEADS.size), 1.0, None, None, HEADS)


@triton.jit(
    do_not_specialize=[
        *("cos", "sin", "cos_batch", "cos_token", "sin_batch", "sin_token"),
        *("capacity", "end", "tokens"),
    ]
)
def rotary_append(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    cos_batch: tl.tensor,
    cos_token: tl.tensor,
    sin_batch: tl.tensor,
    sin_token: tl.tensor,
    capacity: tl.tensor,
    end: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    """Write the queries [batch, tokens, heads, size], and the keys and values that end at `end`.

    The grid is (batch, query heads + key heads).
    """
    batch, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, channel = tl.arange(0, TOKENS).to(tl.int64)[:, None], tl.arange(0, HEADS.tile)[None, :]
    rows, exists = qkv + (batch * tokens + token) * HEADS.width, token < tokens
    cos += batch * cos_batch + token * cos_token
    sin += batch * sin_batch + token * sin_token
    inside = exists & (channel < HEADS.size)
    if head < HEADS.query_heads:
        turned = read_queries(rows, head, exists, cos, sin, query_norm, HEADS)
        line = (batch * tokens + token) * HEADS.query_heads + head
        tl.store(
            query + line * HEADS.size + channel, narrow(turned, query.dtype.element_ty), mask=inside
        )
    else:
        key_head = head - HEADS.query_heads
        new_keys, new_values = read_keys_and_values(
            rows, key_head, exists, cos, sin, key_norm, HEADS
        )
        index = (
            (batch * HEADS.key_heads + key_head) * capacity + end - tokens + token
        ) * HEADS.size + channel
        tl.store(keys + index, narrow(new_keys, keys.dtype.element_ty), mask=inside)
        tl.store(values + index, narrow(new_values, values.dtype.element_ty), mask=inside)
