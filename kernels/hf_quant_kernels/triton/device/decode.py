"""The one decode step that every kernel and format shares. CODE is a `code.Code`.

Each word is loaded once. A mask then takes one code from each half of the word, or from each of
its bytes, so that the result is already a register of two float16 or four int8 operands.
"""

import triton
import triton.language as tl

from .grids import group_of, load_grid, load_halves, load_or_zero, load_row_scale
from .numbers import INTERPRETED, as_float, narrow, widen

SIGNS = tl.constexpr(0x80808080 - (1 << 32))  # the top bit of each byte


@triton.jit
def load_words(
    rows: tl.tensor,
    start: tl.tensor,
    words: tl.tensor,
    COLUMNS: tl.constexpr,
    CODE: tl.constexpr,
    BY_THREAD: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high words of COLUMNS columns from column `start * COLUMNS` on.

    `rows` points at the first word of each row. Without a high plane, the low one is repeated.
    BY_THREAD narrows the high plane's loads to the words that serve one load of the low plane.
    Otherwise `words` may be None, if all these columns exist.
    """
    LOW: tl.constexpr = COLUMNS * CODE.low // 32
    HIGH: tl.constexpr = COLUMNS * CODE.high // 32
    if CODE.high == 0:
        low = _load_plane(rows, start * LOW + tl.arange(0, LOW), words)
        high = low
    else:
        BLOCK: tl.constexpr = 2 * (CODE.low + CODE.high)
        first = start * (LOW + HIGH)
        i = tl.arange(0, LOW)
        low = _load_plane(rows, first + i // (2 * CODE.low) * BLOCK + i % (2 * CODE.low), words)
        first += 2 * CODE.low
        if BY_THREAD and CODE.high == 1:
            # One high word is loaded for each pair of low words. Loading them as a flat vector
            # keeps the compiler from picking a layout that would need a trip through memory.
            pair = 2 * tl.arange(0, LOW // 2)
            j = pair // CODE.low
            index = (first + j // 2 * BLOCK + j % 2)[None, :]
            where, inside = tl.broadcast(rows[:, None] + index, index < words)
            high = tl.load(tl.ravel(where), mask=tl.ravel(inside), other=0)
            high = tl.reshape(high, (rows.shape[0], LOW // 2)) >> (pair % CODE.low)[None, :]
        else:
            j = tl.arange(0, HIGH)
            index = first + j // (2 * CODE.high) * BLOCK + j % (2 * CODE.high)
            high = _load_plane(rows, tl.max_contiguous(index, 2) if BY_THREAD else index, words)
    return low, high


@triton.jit
def _load_plane(rows: tl.tensor, index: tl.tensor, words: tl.tensor) -> tl.tensor:
    inside = None if words is None else index[None, :] < words
    return load_or_zero(rows[:, None] + index[None, :], inside)


@triton.jit
def cut(tile: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """[rows, columns] as PIECES consecutive slices of its columns, 64 at most."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    pieces: tl.tuple = (tile,)
    for level in tl.static_range(6):
        if PIECES >> level > 1:
            halves: tl.tuple = ()
            for i in tl.static_range(1 << level):
                pair = tl.reshape(pieces[i], (ROWS, 2, COLUMNS >> level + 1))
                left, right = tl.split(tl.permute(pair, (0, 2, 1)))
                halves += (left, right)
            pieces = halves
    return pieces


@triton.jit
def line_up(low: tl.tensor, high: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """One high word for each low word, shifted so that its fields start where theirs do.

    Words that are already lined up stay as they are.
    """
    if low.shape[1] == 2 * high.shape[1]:
        high = tl.join(high, high >> CODE.high)
    elif low.shape[1] == 4 * high.shape[1]:
        high = tl.join(tl.join(high, high >> 2), tl.join(high >> 1, high >> 3))
    return tl.reshape(high, low.shape)


@triton.jit
def _move(
    word: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The WIDTH bits at FROM, moved to TO, in each lane. A lane is a half or a byte of the word,
    and LANES has the lowest bit of each set."""
    moved = word >> (FROM - TO) if FROM >= TO else word << (TO - FROM)
    MASK: tl.constexpr = ((1 << WIDTH) - 1 << TO) * LANES
    return moved & (MASK - (MASK >> 31 << 32))


@triton.jit
def _twice(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A word that holds VALUE twice. Zero becomes -0.0, which keeps the sign of a sum."""
    bits = tl.full((), VALUE, DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)
    bits |= 0x8000 if VALUE == 0 else 0
    return bits | (bits << 16)


@triton.jit
def _halves(
    word: tl.tensor, TIMES: tl.constexpr, PLUS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """`half * TIMES + PLUS`, which must be exact, for both halves of a word, on a new last axis."""
    if not INTERPRETED and tl.target_info.is_cuda():
        # From the plain form, LLVM separates the halves and spends an instruction to pair others.
        PAIR: tl.constexpr = "f16x2" if tl.float16 == DTYPE else "bf16x2"
        halves = tl.inline_asm_elementwise(
            "{.reg .b32 both; fma.rn." + PAIR + " both, $2, $3, $4; mov.b32 {$0, $1}, both;}",
            "=h,=h,r,r,r",
            [word, _twice(TIMES, DTYPE), _twice(PLUS, DTYPE)],
            (DTYPE.value, DTYPE.value),
            is_pure=True,
            pack=1,
        )
        pair = tl.join(halves[0], halves[1])
    else:
        pair = tl.join(word.to(tl.int16), (word >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
        if tl.bfloat16 == DTYPE:  # the interpreter cannot compute in bfloat16
            pair = widen(pair)
        pair = pair * TIMES if PLUS == 0 else pair * TIMES + PLUS
    return pair


@triton.jit
def _halves_on_grid(
    word: tl.tensor, TIMES: tl.constexpr, plus: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """`_halves` with a float32 `plus` for each word, which DTYPE must hold. If there is a `scale`,
    the result is multiplied by it, and rounded to DTYPE."""
    if not INTERPRETED and tl.target_info.is_cuda():
        FMA: tl.constexpr = "fma.rn.f16x2" if tl.float16 == DTYPE else "fma.rn.bf16x2"
        ADD: tl.constexpr = FMA + " both, $2, $3, plus;"
        SCALE: tl.constexpr = "" if scale is None else FMA + " both, both, scale, $6;"
        factor = plus if scale is None else scale
        halves = tl.inline_asm_elementwise(
            "{.reg .b32 both, plus, scale; mov.b32 plus, {$4, $4}; mov.b32 scale, {$5, $5};"
            + (ADD + SCALE + "mov.b32 {$0, $1}, both;}"),
            "=h,=h,r,r,h,h,r",
            [word, _twice(TIMES, DTYPE), plus.to(DTYPE), factor.to(DTYPE), _twice(0, DTYPE)],
            (DTYPE.value, DTYPE.value),
            is_pure=True,
            pack=1,
        )
        pair = tl.join(halves[0], halves[1])
    else:
        pair = _halves(word, TIMES, 0, DTYPE)
        pair += plus.to(pair.dtype)[:, :, None]
        if scale is not None:
            pair *= scale.to(pair.dtype)[:, :, None]
            if tl.bfloat16 == DTYPE:  # `_halves` gave float32
                pair = widen(narrow(pair, DTYPE))
    return pair


@triton.jit
def _integer_pair(
    low: tl.tensor,
    high: tl.tensor,
    plus: tl.tensor,
    scale: tl.tensor,
    AT: tl.constexpr,
    CODE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """A small integer, read as a float, is that multiple of the smallest subnormal. So a mask and
    one product decode it, with no conversion."""
    # Codes of one byte share a shift, as far as the float has room for them where they are.
    FITS: tl.constexpr = AT % 8 + CODE.low + CODE.high <= DTYPE.fp_mantissa_width + 1
    TO: tl.constexpr = AT % 8 if FITS else 0
    word = _move(low ^ SIGNS if CODE.twos_complement else low, AT, TO, CODE.low, 0x10001)
    if CODE.high > 0:
        word |= _move(high, AT, TO + CODE.low, CODE.high, 0x10001)
    SUBNORMAL: tl.constexpr = DTYPE.exponent_bias + DTYPE.fp_mantissa_width - 1
    TIMES: tl.constexpr = 2.0 ** (SUBNORMAL - TO) / CODE.gain
    if plus is None:
        pair = _halves(word, TIMES, -CODE.offset / CODE.gain, DTYPE)
    else:
        pair = _halves_on_grid(word, TIMES, plus, scale, DTYPE)
    return pair


@triton.jit
def _float_pair(
    low: tl.tensor,
    high: tl.tensor,
    plus: tl.tensor,
    scale: tl.tensor,
    AT: tl.constexpr,
    CODE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The code's fields go where DTYPE has its own, and a product corrects the exponent's bias."""
    TO: tl.constexpr = DTYPE.fp_mantissa_width - CODE.mantissa_bits
    if CODE.high > 0:
        word = _move(low, AT, TO, CODE.low, 0x10001)
        word |= _move(high, AT, TO + CODE.low, CODE.high - 1, 0x10001)
        word |= _move(high, AT + CODE.high - 1, 15, 1, 0x10001)
    else:
        word = _move(low, AT, TO, CODE.low - 1, 0x10001)
        word |= _move(low, AT + CODE.low - 1, 15, 1, 0x10001)
    TIMES: tl.constexpr = 2.0 ** (DTYPE.exponent_bias - CODE.exponent_bias)
    if plus is None:
        pair = _halves(word, TIMES, 0, DTYPE)
    else:
        pair = _halves_on_grid(word, TIMES, plus, scale, DTYPE)
    return pair


@triton.jit
def _in_column_order(parts: tl.tuple, COLUMNS: tl.constexpr) -> tl.tensor:
    """Interleave `parts`, of which number j holds code j of each lane of each word. Only joins
    are used, because they keep a word's codes within one thread."""
    for level in tl.static_range(3):
        if len(parts) == 8 >> level:
            joined: tl.tuple = ()
            for j in tl.static_range(4 >> level):
                joined += (tl.join(parts[j], parts[j + (4 >> level)]),)
            parts = joined
    return tl.reshape(parts[0], (parts[0].shape[0], COLUMNS))


@triton.jit
def half_values(
    low: tl.tensor, high: tl.tensor, CODE: tl.constexpr, DTYPE: tl.constexpr = tl.float16
) -> tl.tensor:
    """value(code) / CODE.gain as [rows, columns]. float16 and bfloat16 both hold it exactly."""
    high = line_up(low, high, CODE)
    parts: tl.tuple = ()
    for at in tl.static_range(0, 16, tl.constexpr(CODE.low)):
        if CODE.is_float:
            parts += (_float_pair(low, high, None, None, at, CODE, DTYPE),)
        else:
            parts += (_integer_pair(low, high, None, None, at, CODE, DTYPE),)
    return _in_column_order(parts, low.shape[1] * 32 // CODE.low)


@triton.jit
def for_each_word(by_run: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """[rows, runs] as [rows, WORDS]. No word holds codes of two runs."""
    ROWS: tl.constexpr = by_run.shape[0]
    RUNS: tl.constexpr = by_run.shape[1]
    # If a reshape made the new axis, Triton would move each decoded weight through shared memory.
    repeated = tl.broadcast_to(by_run[:, :, None], (ROWS, RUNS, WORDS // RUNS))
    return tl.reshape(repeated, (ROWS, WORDS))


@triton.jit
def values_on_grid(
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    CODE: tl.constexpr,
    FEED: tl.constexpr,
    DTYPE: tl.constexpr = tl.float16,
) -> tl.tensor:
    """(value - zero) / CODE.gain as [rows, columns], given what each word's bytes stand for.

    The difference has 8 bits, so it is exact, and the instruction that decodes a code subtracts
    too. With FEED.scales_first it is also multiplied by the scale's byte, and rounded once.
    """
    high = line_up(low, high, CODE)
    plus = zero * (-1 / CODE.gain)
    factor = scale if FEED.scales_first else None
    parts: tl.tuple = ()
    for at in tl.static_range(0, 16, tl.constexpr(CODE.low)):
        if CODE.is_float:
            parts += (_float_pair(low, high, plus, factor, at, CODE, DTYPE),)
        else:
            parts += (_integer_pair(low, high, plus, factor, at, CODE, DTYPE),)
    return _in_column_order(parts, low.shape[1] * 32 // CODE.low)


@triton.jit
def byte_word(low: tl.tensor, high: tl.tensor, AT: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """Four codes, one in each byte: those at bit AT of the bytes of `low`. `high` is lined up."""
    if CODE.low == 8:
        word = low if CODE.twos_complement else low ^ SIGNS
    else:
        word = _move(low, AT, 0, CODE.low, 0x1010101)
    if CODE.high > 0:
        word |= _move(high, AT, CODE.low, CODE.high, 0x1010101)
    return word


@triton.jit
def byte_values(low: tl.tensor, high: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """`value(code) + CODE.byte_offset` as int8: [rows, columns]."""
    high = line_up(low, high, CODE)
    parts: tl.tuple = ()
    for at in tl.static_range(0, 8, tl.constexpr(CODE.low)):
        word = byte_word(low, high, at, CODE)
        even = tl.join(word.to(tl.int8), (word >> 16).to(tl.int8))
        odd = tl.join((word >> 8).to(tl.int8), (word >> 24).to(tl.int8))
        parts += (tl.join(even, odd),)
    return _in_column_order(parts, low.shape[1] * 32 // CODE.low)


@triton.jit
def load_weights(
    qweight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    column_scale: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    factor: tl.tensor,
    COLUMNS: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    """Fully decoded float32 weights: the columns of tile number `tile`, for the int64 `row`s,
    which count through the whole stack of experts. Compact rows are divided by their `factor`, a
    power of two, if there is one."""
    ROWS: tl.constexpr = row.shape[0]
    RUN: tl.constexpr = min(CODE.run, COLUMNS)
    low, high = load_words(qweight + row * words, tile, words, COLUMNS, CODE)
    values = tl.reshape(half_values(low, high, CODE).to(tl.float32), (ROWS, COLUMNS // RUN, RUN))
    first = tile * COLUMNS + tl.arange(0, COLUMNS // RUN) * RUN
    group = group_of(first, columns, CODE)[None, :]
    scale, zero = load_grid(scales, zeros, row[:, None], group, groups, None, CODE)
    if CODE.row_scale_bytes > 0:
        row_scale = load_row_scale(scales, row, groups, CODE)
        if factor is not None:
            row_scale *= as_float((254 << 23) - factor.to(tl.int32, bitcast=True))
        scale *= row_scale[:, None]
    values *= CODE.gain
    if CODE.has_zeros:
        values -= zero[:, :, None]
    weights = tl.reshape(values * scale[:, :, None], (ROWS, COLUMNS))
    if column_scale is not None:
        column = tile * COLUMNS + tl.arange(0, COLUMNS)
        weights *= load_halves(column_scale, expert * columns + column, column < columns)[None, :]
    return weights
