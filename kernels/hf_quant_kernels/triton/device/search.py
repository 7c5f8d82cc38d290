"""The grids of a whole stack's groups: the searched ones, and plain ones to compare them with.

CODE is a `code.Code`, and RULES a `search.SearchRules`.
"""

import triton
import triton.language as tl

from .fit import best_grid, nearest
from .numbers import round_to_integer
from .stacks import SIZES, address_of, load_floats, or_one, own_items


@triton.jit
def element_of(CODE: tl.constexpr, RULES: tl.constexpr) -> tl.tuple:
    """The element as `fit.nearest` takes it."""
    return (
        tl.full((), RULES.lowest, tl.float32),
        tl.full((), RULES.highest, tl.float32),
        tl.full((), CODE.mantissa_bits, tl.int32),
        tl.full((), CODE.exponent_bias, tl.int32),
    )


@triton.jit
def _min_max_grid(
    low: tl.tensor, high: tl.tensor, CODE: tl.constexpr, RULES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    top = tl.full(low.shape, RULES.highest, tl.float32)
    if CODE.has_zeros:
        scale = tl.div_rn(high - low, top)
        zero = tl.where(scale > 0, tl.div_rn(tl.abs(low), or_one(scale)), 0.0)
    else:
        scale, zero = tl.div_rn(tl.abs(tl.maximum(-low, high)), top), top * 0.0
    return scale, zero


@triton.jit(do_not_specialize=[*SIZES, "groups", "size", "count", "rounds"])
def search_grids(
    weight: tl.tensor,
    column_scale: tl.tensor,
    importance: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    groups: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    rounds: tl.tensor,
    steps: tl.tensor,
    CODE: tl.constexpr,
    RULES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`fit_grids` on the weight over its column scale, for `total` groups. A row's last groups may
    be short or empty. A group whose zero could not be stored gets the min-max grid."""
    stack = (weight, expert_stride, row_stride, column_stride, rows, columns)
    index, exists = own_items(total, ROWS)
    row, first = index // groups, index % groups * size
    own, length = row // rows * columns + first, tl.minimum(columns - first, size).to(tl.int32)
    values = address_of(stack, row, first)
    source = (values, column_stride, column_scale + own, importance + own, length)
    element = element_of(CODE, RULES)
    SYMMETRIC: tl.constexpr = not CODE.has_zeros
    WHOLE: tl.constexpr = RULES.whole_zeros and CODE.has_zeros
    scale, offset, extremes = best_grid(
        source, element, starts, count, rounds, steps, CODE.is_float, SYMMETRIC, WHOLE, COLUMNS
    )
    zero = tl.div_rn(-offset, or_one(scale))
    is_usable = (scale > 0) & (zero >= RULES.lowest_zero) & (zero <= RULES.highest_zero)
    plain_scale, plain_zero = _min_max_grid(extremes[0], extremes[1], CODE, RULES)
    zero = tl.where(is_usable, zero, plain_zero)
    if WHOLE:
        zero = tl.abs(round_to_integer(zero))
    tl.store(scales + index, tl.where(is_usable, scale, plain_scale), mask=exists)
    tl.store(zeros + index, zero, mask=exists)


@triton.jit(do_not_specialize=[*SIZES, "groups", "size", "count"])
def plain_errors(
    weight: tl.tensor,
    spans: tl.tensor,
    errors: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    groups: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    steps: tl.tensor,
    CODE: tl.constexpr,
    RULES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The norm of each group's errors on the best grid that has one of `count` `spans` of steps
    between the group's extremes."""
    stack = (weight, expert_stride, row_stride, column_stride, rows, columns)
    index, exists = own_items(total, ROWS)
    row, first = index // groups, index % groups * size
    end, nothing = tl.minimum(first + size, columns), tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    lows, highs = nothing, nothing
    for step in range(steps):
        column = first + step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        x = load_floats(stack, row, column, column < end)
        lows, highs = tl.minimum(lows, x), tl.maximum(highs, x)
    low, high = tl.min(lows, 1, keep_dims=True), tl.max(highs, 1, keep_dims=True)
    full_scale, full_zero = _min_max_grid(low, high, CODE, RULES)
    least = tl.full((ROWS, 1), float("inf"), tl.float32)
    for span in range(count):
        share = tl.load(spans + span) / RULES.highest
        zero = round_to_integer(full_zero * share) if RULES.whole_zeros else full_zero * share
        squares = nothing
        for step in range(steps):
            column = first + step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            x = load_floats(stack, row, column, column < end)
            exact = x / or_one(full_scale) * share + zero
            miss = nearest(exact, element_of(CODE, RULES), CODE.is_float) - exact
            squares += tl.where(column < end, miss * miss, 0.0)
        least = tl.minimum(least, tl.sqrt_rn(tl.sum(squares, 1, keep_dims=True)) / share)
    tl.store(errors + index, least * full_scale, mask=exists)
