"""From a whole stack's grids to its stored tensors. CODE and RULES are as in `search.py`.

Each row also gets a line of `notes`, from which the host decides whether the result is fit to keep.
"""

import triton
import triton.language as tl

from .fit import nearest
from .grids import group_of, load_grid, load_row_scale
from .numbers import as_float, magnitude_bits, narrow, round_to_integer, widen
from .search import element_of
from .stacks import SIZES, load_floats, or_one, own_items

# The places in a line of notes. An error is the norm of a row's errors, on its grid as that was
# searched or as it is stored.
LARGEST_SCALE, SMALLEST_SCALE, SEARCHED_ERROR, STORED_ERROR, NOTES = map(tl.constexpr, range(5))


@triton.jit
def _to_bytes(
    scale: tl.tensor,
    zero: tl.tensor,
    largest: tl.tensor,
    row_scale: tl.tensor,
    CODE: tl.constexpr,
    RULES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Compact scales and zeros. A scale is rounded up where its grid would clip too much, and the
    zero moves so that the grid's middle stays where it is."""
    exact = tl.div_rn(scale, row_scale)
    least = tl.ceil(exact * (1 - RULES.most_clipped_steps / RULES.highest))
    multiple = tl.minimum(tl.maximum(round_to_integer(exact), least), 255.0)
    is_largest = (scale == largest) & (row_scale > RULES.smallest_row_scale)
    multiple = tl.where(is_largest, 255.0, multiple)
    ratio = tl.where(multiple > 0, tl.div_rn(exact, or_one(multiple)), 1.0)
    moved = ((zero - RULES.highest / 2) * ratio + RULES.highest / 2) * (1 / CODE.zero_step)
    steps = round_to_integer(tl.minimum(tl.maximum(moved, 0.0), 255.0))
    return multiple.to(tl.int32).to(tl.uint8), steps.to(tl.int32).to(tl.uint8)


@triton.jit(do_not_specialize=["total", "groups", "steps"])
def store_grids(
    scales: tl.tensor,
    zeros: tl.tensor,
    scale_bytes: tl.tensor,
    zero_bytes: tl.tensor,
    notes: tl.tensor,
    total: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    CODE: tl.constexpr,
    RULES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Note each row's largest scale and its smallest above 0, and write compact scales."""
    row, exists = own_items(total, ROWS)
    highs = tl.full((ROWS, COLUMNS), 0, tl.int32)
    lows = tl.full((ROWS, COLUMNS), float("inf"), tl.float32)
    for step in range(steps):
        group = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        scale = tl.load(scales + row * groups + group, mask=group < groups, other=0.0)
        highs = tl.maximum(highs, magnitude_bits(scale))
        lows = tl.where(scale > 0, tl.minimum(lows, scale), lows)
    largest = as_float(tl.max(highs, 1, keep_dims=True))
    smallest = tl.minimum(tl.min(lows, 1, keep_dims=True), largest)
    tl.store(notes + row * NOTES + LARGEST_SCALE, largest, mask=exists)
    tl.store(notes + row * NOTES + SMALLEST_SCALE, smallest, mask=exists)
    if CODE.is_compact:
        row_scale = tl.div_rn(largest, tl.full(largest.shape, 255.0, tl.float32))
        row_scale = widen(narrow(tl.maximum(row_scale, RULES.smallest_row_scale), tl.bfloat16))
        own, bits = scale_bytes + row * (groups + CODE.row_scale_bytes), magnitude_bits(row_scale)
        tl.store(own + groups, (bits >> 16).to(tl.uint8), mask=exists)
        tl.store(own + groups + 1, (bits >> 24).to(tl.uint8), mask=exists)
        for step in range(steps):
            group = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
            index, inside = row * groups + group, exists & (group < groups)
            scale = tl.load(scales + index, mask=inside, other=0.0)
            zero = tl.load(zeros + index, mask=inside, other=0.0)
            multiple, zero_steps = _to_bytes(scale, zero, largest, row_scale, CODE, RULES)
            tl.store(own + group, multiple, mask=inside)
            tl.store(zero_bytes + index, zero_steps, mask=inside)


@triton.jit
def _codes(values: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """The codes of an element's values. A negative zero is never written."""
    if CODE.is_float:
        # This product gives float32 the element's exponent, and its subnormals too.
        bits = magnitude_bits(values * 2.0 ** (CODE.exponent_bias - 127))
        sign = tl.where(values < 0, 1 << (CODE.low + CODE.high - 1), 0)
        codes = (bits >> (23 - CODE.mantissa_bits)) | sign
    elif CODE.twos_complement:
        codes = values.to(tl.int32) & 255
    else:
        codes = values.to(tl.int32) + CODE.offset
    return codes


@triton.jit
def _store_plane(
    fields: tl.tensor,
    where: tl.tensor,
    first: tl.tensor,
    words: tl.tensor,
    exists: tl.tensor,
    WIDTH: tl.constexpr,
    CODE: tl.constexpr,
) -> None:
    """Join `fields` of WIDTH bits, each at its place in a word, and store them from word `first`
    on. `formats/packing.py` describes the blocks."""
    WORDS: tl.constexpr = fields.shape[1] * WIDTH // 32
    joined = tl.sum(tl.reshape(fields, (fields.shape[0], WORDS, 32 // WIDTH)), 2)
    i = tl.arange(0, WORDS)[None, :]
    index = first + i // (2 * WIDTH) * (2 * (CODE.low + CODE.high)) + i % (2 * WIDTH)
    tl.store(where + index, joined, mask=exists & (index < words))


@triton.jit(do_not_specialize=[*SIZES, "groups", "words"])
def store_codes(
    weight: tl.tensor,
    column_scale: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    qweight: tl.tensor,
    stored_scales: tl.tensor,
    stored_zeros: tl.tensor,
    notes: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    groups: tl.tensor,
    words: tl.tensor,
    steps: tl.tensor,
    CODE: tl.constexpr,
    RULES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Pick and pack the codes on the stored grids, and note each row's errors."""
    stack = (weight, expert_stride, row_stride, column_stride, rows, columns)
    row, exists = own_items(total, ROWS)
    element = element_of(CODE, RULES)
    unit = or_one(tl.load(notes + row * NOTES + LARGEST_SCALE))  # keeps squares from overflowing
    searched = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    stored = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    i = tl.arange(0, COLUMNS)[None, :]
    place = i % (32 // CODE.low) * CODE.low
    for step in range(steps):
        column = step * COLUMNS + i
        inside, group = column < columns, group_of(column, columns, CODE)
        divisor = tl.load(column_scale + row // rows * columns + column, mask=inside, other=1.0)
        x = tl.div_rn(load_floats(stack, row, column, inside), divisor)

        scale, zero = tl.load(scales + row * groups + group), tl.load(zeros + row * groups + group)
        miss = (nearest(x / or_one(scale) + zero, element, CODE.is_float) - zero) * scale - x
        miss = tl.where(inside, miss / unit * divisor, 0.0)
        searched += miss * miss

        scale, zero = load_grid(stored_scales, stored_zeros, row, group, groups, None, CODE)
        if CODE.is_compact:
            scale *= load_row_scale(stored_scales, row, groups, CODE)
        exact = tl.where(scale > 0, tl.div_rn(x, or_one(scale)), 0.0) + zero
        values = nearest(exact, element, CODE.is_float)
        miss = tl.where(inside, ((values - zero) * scale - x) / unit * divisor, 0.0)
        stored += miss * miss

        codes, where = tl.where(inside, _codes(values, CODE), 0), qweight + row * words
        first = step * (COLUMNS * (CODE.low + CODE.high) // 32)
        low = (codes & ((1 << CODE.low) - 1)) << place
        _store_plane(low, where, first, words, exists, CODE.low, CODE)
        if CODE.high > 0:
            served = i // (32 // CODE.low) % (CODE.low // CODE.high)
            high = codes >> CODE.low << (place + served * CODE.high)
            _store_plane(high, where, first + 2 * CODE.low, words, exists, CODE.high, CODE)
    line = notes + row * NOTES
    tl.store(line + SEARCHED_ERROR, tl.sqrt_rn(tl.sum(searched, 1)[:, None]) * unit, mask=exists)
    tl.store(line + STORED_ERROR, tl.sqrt_rn(tl.sum(stored, 1)[:, None]) * unit, mask=exists)
