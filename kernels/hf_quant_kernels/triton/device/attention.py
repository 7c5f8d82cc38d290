"""A fused layer's attention over a float cache, with the rotary embedding and the cache's append.

A program takes a tile of one key head's queries through one part of the cache, and leaves a partial
softmax for `coded_attention.join_parts`. The last part is the new tokens. Its programs make their
keys and values, use them from registers, and store them. No program reads those positions from the
cache, so none depends on another. The grid does not depend on the cache's length.
"""

import triton
import triton.language as tl

from .coded_attention import HIDDEN, weigh
from .numbers import INTERPRETED, narrow, widen
from .rotary import TOKENS, read_keys_and_values, read_queries


@triton.jit
def _times(x: tl.tensor, y: tl.tensor, sums: tl.tensor, IN_FLOAT32: tl.constexpr) -> tl.tensor:
    """`x @ y + sums` for a float32 x. On matrix units, two terms of y's dtype stand for each x."""
    if IN_FLOAT32:
        sums += tl.dot(x, widen(y), input_precision="ieee")
    else:
        high = narrow(x, y.dtype)
        low = narrow(x - widen(high), y.dtype)
        if INTERPRETED:  # the interpreter cannot compute in bfloat16
            high, low, y = widen(high), widen(low), widen(y)
        sums = tl.dot(low, y, tl.dot(high, y, sums))
    return sums


@triton.jit
def _shows_any(mask: tl.tensor, is_seen: tl.tensor, LOWEST: tl.constexpr) -> tl.tensor:
    entries = tl.load(mask, mask=is_seen, other=0)
    is_shown = entries != 0 if LOWEST is None else ~(widen(entries) <= LOWEST)
    return tl.max((is_seen & is_shown).to(tl.int32)) > 0


@triton.jit(
    do_not_specialize=[
        *("position", "capacity", "first", "end", "cos", "sin", "mask", "cos_batch", "cos_token"),
        *("sin_batch", "sin_token", "mask_batch", "mask_token", "is_causal", "tokens"),
        *("scale_bits", "cap_bits"),
    ]
)
def attend_and_append(
    qkv: tl.tensor,  # float32 [batch, tokens, HEADS.width]
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    sums_out: tl.tensor,  # [batch, tokens, heads, parts, size]
    totals_out: tl.tensor,  # [batch, tokens, heads, parts, 2]
    keys: tl.tensor,  # [batch, key heads, capacity, size]
    values: tl.tensor,
    position: tl.tensor,  # of the first new token; with None, the new tokens end at `end`
    capacity: tl.tensor,
    first: tl.tensor,  # the mask covers positions `first` to `end - 1`
    end: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    mask: tl.tensor,
    cos_batch: tl.tensor,
    cos_token: tl.tensor,
    sin_batch: tl.tensor,
    sin_token: tl.tensor,
    mask_batch: tl.tensor,
    mask_token: tl.tensor,
    is_causal: tl.tensor,
    tokens: tl.tensor,
    scale_bits: tl.tensor,
    cap_bits: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_CAP: tl.constexpr,
    LOWEST: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
) -> None:
    SHARING: tl.constexpr = HEADS.query_heads // HEADS.key_heads
    tiles, part, parts = tl.cdiv(tokens * SHARING, TOKENS), tl.program_id(1), tl.num_programs(1)
    group, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    batch, key_head = group // HEADS.key_heads, (group % HEADS.key_heads).to(tl.int32)
    number = tile * TOKENS + tl.arange(0, TOKENS)
    token, head = (number // SHARING).to(tl.int64), key_head * SHARING + number % SHARING
    is_query = (token < tokens)[:, None]
    channel = tl.arange(0, HEADS.tile)[None, :]
    qkv += batch * tokens * HEADS.width
    cos += batch * cos_batch
    sin += batch * sin_batch
    keys += group * capacity * HEADS.size
    values += group * capacity * HEADS.size
    mask_row = (batch * mask_batch + token * mask_token - first)[:, None]
    new = (end - tokens).to(tl.int64) if position is None else tl.load(position)

    largest, total = tl.full((TOKENS,), HIDDEN, tl.float32), tl.zeros((TOKENS,), tl.float32)
    sums = tl.zeros((TOKENS, channel.shape[1]), tl.float32)
    start = first.to(tl.int64) + part * BLOCK
    if (new < first) | (new + tokens > end):
        # The host cannot see that a static cache is full. Nothing is written, and results are NaN.
        sums += float("nan")
    elif (part == parts - 1) | (start < end):
        at = token[:, None]
        query = read_queries(
            qkv + at * HEADS.width,
            head[:, None],
            is_query,
            cos + at * cos_token,
            sin + at * sin_token,
            query_norm,
            HEADS,
        )
        if part == parts - 1:
            own = tl.arange(0, TOKENS).to(tl.int64)
            down, across = own[:, None], own[None, :]
            new_keys, new_values = read_keys_and_values(
                qkv + down * HEADS.width,
                key_head,
                down < tokens,
                cos + down * cos_token,
                sin + down * sin_token,
                key_norm,
                HEADS,
            )
            stored_keys = narrow(new_keys, keys.dtype.element_ty)
            stored_values = narrow(new_values, values.dtype.element_ty)
            is_stored = (down < tl.where(tile == 0, tokens, 0)) & (channel < HEADS.size)
            tl.store(keys + (new + down) * HEADS.size + channel, stored_keys, mask=is_stored)
            tl.store(values + (new + down) * HEADS.size + channel, stored_values, mask=is_stored)

            sees_new = is_query & (across < tokens - is_causal * (tokens - 1 - at))
            new_products = _times(
                query, tl.trans(stored_keys), tl.zeros((TOKENS, TOKENS), tl.float32), IN_FLOAT32
            )
            new_weights, _, largest = weigh(
                new_products,
                sees_new,
                mask,
                mask_row + new + across,
                largest,
                scale_bits,
                cap_bits,
                HAS_CAP,
                LOWEST,
            )
            total, sums = (
                tl.sum(new_weights, 1),
                _times(new_weights, stored_values, sums, IN_FLOAT32),
            )
        else:
            while start < end:
                slot = start + tl.arange(0, BLOCK)
                is_old = (slot < end) & ((slot < new) | (slot >= new + tokens))
                is_seen, mask_index = is_query & is_old[None, :], mask_row + slot[None, :]
                is_needed = start < end
                if position is not None and mask is not None:  # most of a static cache is empty
                    is_needed = _shows_any(mask + mask_index, is_seen, LOWEST)
                if is_needed:
                    index = slot[:, None] * HEADS.size + channel
                    inside = is_old[:, None] & (channel < HEADS.size)
                    old_keys = tl.load(keys + index, mask=inside, other=0.0)
                    old_values = tl.load(values + index, mask=inside, other=0.0)
                    products = _times(
                        query, tl.trans(old_keys), tl.zeros((TOKENS, BLOCK), tl.float32), IN_FLOAT32
                    )
                    weights, kept, largest = weigh(
                        products,
                        is_seen,
                        mask,
                        mask_index,
                        largest,
                        scale_bits,
                        cap_bits,
                        HAS_CAP,
                        LOWEST,
                    )
                    total = total * kept + tl.sum(weights, 1)
                    sums = _times(weights, old_values, sums * kept[:, None], IN_FLOAT32)
                start += (parts - 1) * BLOCK

    place = ((batch * tokens + token) * HEADS.query_heads + head) * parts + part
    tl.store(totals_out + place * 2, largest, mask=token < tokens)
    tl.store(totals_out + place * 2 + 1, total, mask=token < tokens)
    where = sums_out + place[:, None] * HEADS.size + channel
    tl.store(where, sums, mask=is_query & (channel < HEADS.size))
