"""Attention over a quantized cache. `formats/cache_codes.py` defines its blocks.

A program takes a tile of one key head's queries through one part of the cache, and leaves a
partial softmax. A second kernel joins the parts in a fixed order. Codes enter the matrix units as
they are, and their scales go into the queries and the weights.
"""

import triton
import triton.language as tl

from .numbers import as_float, half_dot, narrow, round_to_bfloat16, widen

BLOCK = tl.constexpr(64)  # positions
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def _product(x: tl.tensor, y: tl.tensor, sums: tl.tensor, IN_FLOAT32: tl.constexpr) -> tl.tensor:
    """`x @ y + sums`, where y is exact in bfloat16. Two bfloat16 terms stand for each x."""
    if IN_FLOAT32:
        sums += tl.dot(x, y, input_precision="ieee")
    else:
        high, exact = round_to_bfloat16(x), round_to_bfloat16(y)
        sums = half_dot(round_to_bfloat16(x - widen(high)), exact, half_dot(high, exact, sums))
    return sums


@triton.jit
def _read_queries(
    rows: tl.tensor,
    is_query: tl.tensor,
    first: tl.tensor,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """CHANNELS of each query. Whole queries would spill, so they are read again for each block."""
    channel = first + tl.arange(0, CHANNELS)[None, :]
    return widen(tl.load(rows + channel, mask=is_query[:, None] & (channel < SIZE), other=0.0))


@triton.jit
def _times_codes(
    x: tl.tensor,
    words: tl.tensor,
    grids: tl.tensor,
    start: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    sums: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
) -> tl.tensor:
    """`x @ matrix[first_row:, first_column:] + sums`. The matrix is stored from word `start`."""
    FIELDS: tl.constexpr = 32 // BITS
    GRIDS_IN_WORD: tl.constexpr = 32 // grids.dtype.element_ty.primitive_bitwidth
    grids += start * GRIDS_IN_WORD
    words += start + 2 * ROWS // GRIDS_IN_WORD
    row = first_row + tl.arange(0, x.shape[1])[None, :]
    scales = widen(tl.load(grids + row, mask=row < ROWS, other=0.0))
    zeros = widen(tl.load(grids + ROWS + row, mask=row < ROWS, other=0.0))
    word = first_row // FIELDS + tl.arange(0, x.shape[1] // FIELDS)[:, None, None]
    column = first_column + tl.arange(0, sums.shape[1])[None, None, :]
    inside = (word < ROWS // FIELDS) & (column < COLUMNS)
    packed = tl.load(words + word * COLUMNS + column, mask=inside, other=0)
    codes = (packed >> (tl.arange(0, FIELDS) * BITS)[None, :, None]) & ((1 << BITS) - 1)
    codes = tl.reshape(codes, (x.shape[1], sums.shape[1])).to(tl.float32)
    return _product(x * scales, codes, sums + tl.sum(x * zeros, 1)[:, None], IN_FLOAT32)


@triton.jit
def _times_floats(
    x: tl.tensor, y: tl.tensor, sums: tl.tensor, IN_FLOAT32: tl.constexpr
) -> tl.tensor:
    wide = widen(y)
    if not IN_FLOAT32 and y.dtype == tl.float16:  # its last three bits need a second term
        high = widen(round_to_bfloat16(wide))
        sums, wide = _product(x, wide - high, sums, IN_FLOAT32), high
    return _product(x, wide, sums, IN_FLOAT32)


@triton.jit
def weigh(
    products: tl.tensor,
    is_seen: tl.tensor,
    mask: tl.tensor,
    mask_index: tl.tensor,
    largest: tl.tensor,
    scale_bits: tl.tensor,
    cap_bits: tl.tensor,
    HAS_CAP: tl.constexpr,
    LOWEST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's weights, the share of the earlier sums that is kept, and the largest score."""
    scores = products * as_float(scale_bits)
    if HAS_CAP:
        cap = as_float(cap_bits)
        scores = cap - 2 * cap / (tl.exp(scores * (2 / cap)) + 1)
    if mask is not None:
        entries = tl.load(mask + mask_index, mask=is_seen, other=0)
        if LOWEST is None:
            is_seen &= entries != 0
        else:
            scores += widen(entries)
            is_seen &= ~(widen(entries) <= LOWEST)
    scores = tl.where(is_seen, scores, HIDDEN)
    next_largest = tl.maximum(largest, tl.max(scores, 1))
    top = tl.where(next_largest == HIDDEN, 0.0, next_largest)
    return tl.exp(scores - top[:, None]), tl.exp(largest - top), next_largest


@triton.jit(
    do_not_specialize=[
        *("blocks_in_batch", "blocks_in_head", "floats_in_batch", "floats_in_head"),
        *("mask_batch", "mask_head", "mask_token", "key_heads", "sharing", "tokens", "first"),
        *("end", "floats", "is_causal", "scale_bits", "cap_bits", "coded_parts", "steps"),
    ]
)
def attend_to_part(
    query: tl.tensor,  # [batch, tokens, heads, key size]
    words: tl.tensor,
    grids: tl.tensor,  # the same memory, in the model's dtype
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    sums_out: tl.tensor,  # [batch, tokens, heads, parts, value size]
    totals_out: tl.tensor,  # [batch, tokens, heads, parts, 2]
    blocks_in_batch: tl.tensor,  # these strides count blocks and positions
    blocks_in_head: tl.tensor,
    floats_in_batch: tl.tensor,
    floats_in_head: tl.tensor,
    mask_batch: tl.tensor,
    mask_head: tl.tensor,
    mask_token: tl.tensor,
    key_heads: tl.tensor,
    sharing: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    floats: tl.tensor,
    is_causal: tl.tensor,
    scale_bits: tl.tensor,
    cap_bits: tl.tensor,
    coded_parts: tl.tensor,  # the later parts take the floats
    steps: tl.tensor,  # blocks in a part
    BITS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    KEY_WORDS: tl.constexpr,
    WORDS: tl.constexpr,
    QUERIES: tl.constexpr,
    HAS_CAP: tl.constexpr,
    LOWEST: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
) -> None:
    # Where a value is wider than the tile, several programs work out the same weights.
    SLICES: tl.constexpr = (VALUE_SIZE + VALUE_TILE - 1) // VALUE_TILE
    program, first_column = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * VALUE_TILE
    tiles, part = tl.cdiv(tokens * sharing, QUERIES), tl.program_id(1)
    group = program // tiles
    batch, key_head = (group // key_heads).to(tl.int64), (group % key_heads).to(tl.int64)
    number = program % tiles * QUERIES + tl.arange(0, QUERIES)
    token, head = number // sharing, key_head * sharing + number % sharing
    is_query = token < tokens
    row = (batch * tokens + token) * key_heads * sharing + head
    query += row[:, None] * KEY_SIZE
    value_column = first_column + tl.arange(0, VALUE_TILE)[None, :]
    mask_row = (batch * mask_batch + head * mask_head + token.to(tl.int64) * mask_token)[:, None]

    lane, coded = tl.arange(0, BLOCK), end - first
    nothing = tl.zeros((QUERIES, BLOCK), tl.float32)
    largest, total = tl.full((QUERIES,), HIDDEN, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, VALUE_TILE), tl.float32)
    if part < coded_parts:
        for step in range(steps):
            # A part that runs past the last block reads that one again, and hides it.
            block = first // BLOCK + part * steps + step
            held = tl.minimum(block, end // BLOCK - 1)
            start = (batch * blocks_in_batch + key_head * blocks_in_head + held) * WORDS
            key = (block * BLOCK - first + lane)[None, :]
            is_seen = is_query[:, None] & (key >= 0) & (key < coded)
            products = nothing
            for channel in range(0, KEY_SIZE, CHANNELS):
                x = _read_queries(query, is_query, channel, KEY_SIZE, CHANNELS)
                products = _times_codes(
                    x, words, grids, start, channel, 0, products, KEY_SIZE, BLOCK, BITS, IN_FLOAT32
                )
            weights, kept, largest = weigh(
                products,
                is_seen,
                mask,
                mask_row + key,
                largest,
                scale_bits,
                cap_bits,
                HAS_CAP,
                LOWEST,
            )
            total, sums = total * kept + tl.sum(weights, 1), sums * kept[:, None]
            start += KEY_WORDS
            sums = _times_codes(
                weights,
                words,
                grids,
                start,
                0,
                first_column,
                sums,
                BLOCK,
                VALUE_SIZE,
                BITS,
                IN_FLOAT32,
            )
    else:
        seen_floats = (floats - is_causal * (tokens - 1 - token))[:, None]
        for step in range(steps):
            position = ((part - coded_parts) * steps + step) * BLOCK + lane
            if tl.min(position) < floats:
                line = batch * floats_in_batch + key_head * floats_in_head + position
                is_held, key = position < floats, (coded + position)[None, :]
                products = nothing
                for channel in range(0, KEY_SIZE, CHANNELS):
                    x = _read_queries(query, is_query, channel, KEY_SIZE, CHANNELS)
                    column = channel + tl.arange(0, CHANNELS)[:, None]
                    inside = is_held[None, :] & (column < KEY_SIZE)
                    tile = tl.load(keys + line[None, :] * KEY_SIZE + column, inside, other=0.0)
                    products = _times_floats(x, tile, products, IN_FLOAT32)
                is_seen = is_query[:, None] & (position[None, :] < seen_floats)
                weights, kept, largest = weigh(
                    products,
                    is_seen,
                    mask,
                    mask_row + key,
                    largest,
                    scale_bits,
                    cap_bits,
                    HAS_CAP,
                    LOWEST,
                )
                total = total * kept + tl.sum(weights, 1)
                value_tile = tl.load(
                    values + line[:, None] * VALUE_SIZE + value_column,
                    mask=is_held[:, None] & (value_column < VALUE_SIZE),
                    other=0.0,
                )
                sums = _times_floats(weights, value_tile, sums * kept[:, None], IN_FLOAT32)

    slot = row * tl.num_programs(1) + part
    has_totals = token < tl.where(first_column == 0, tokens, 0)
    tl.store(totals_out + slot * 2, largest, mask=has_totals)
    tl.store(totals_out + slot * 2 + 1, total, mask=has_totals)
    is_stored = is_query[:, None] & (value_column < VALUE_SIZE)
    tl.store(sums_out + slot[:, None] * VALUE_SIZE + value_column, sums, mask=is_stored)


@triton.jit(do_not_specialize=["heads", "parts", "steps"])
def join_parts(
    sums: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    parts: tl.tensor,
    steps: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A program takes one query. A sink counts as a key that came first and has no value."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, VALUE_TILE)
    largest = tl.full((), HIDDEN, tl.float32)
    if sinks is not None:
        largest = widen(tl.load(sinks + row % heads))
    total, joined = tl.where(largest == HIDDEN, 0.0, 1.0), tl.zeros((VALUE_TILE,), tl.float32)
    for step in range(steps):
        part = step * PARTS + tl.arange(0, PARTS)
        slot, is_part = row * parts + part, part < parts
        own_largest = tl.load(totals + slot * 2, mask=is_part, other=HIDDEN)
        own_total = tl.load(totals + slot * 2 + 1, mask=is_part, other=0.0)
        inside = is_part[:, None] & (column < VALUE_SIZE)[None, :]
        own_sums = tl.load(sums + slot[:, None] * VALUE_SIZE + column[None, :], inside, other=0.0)
        next_largest = tl.maximum(largest, tl.max(own_largest, 0))
        top = tl.where(next_largest == HIDDEN, 0.0, next_largest)
        shares, kept = tl.exp(own_largest - top), tl.exp(largest - top)
        total = total * kept + tl.sum(shares * own_total, 0)
        joined = joined * kept + tl.sum(shares[:, None] * own_sums, 0)
        largest = next_largest
    result = narrow(joined / tl.where(total == 0, 1.0, total), out.dtype.element_ty)
    tl.store(out + row * VALUE_SIZE + column, result, mask=column < VALUE_SIZE)
