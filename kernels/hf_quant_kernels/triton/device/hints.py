"""The search's guesses at each column's spread and importance, for a whole stack at once."""

import triton
import triton.language as tl

from .stacks import SIZES, load_floats, or_one, own_items


@triton.jit(do_not_specialize=SIZES)
def row_sizes(
    weight: tl.tensor,
    sizes: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`sizes` [total, 2] gets each row's largest magnitude, and its mean square in that unit."""
    stack = (weight, expert_stride, row_stride, column_stride, rows, columns)
    row, exists = own_items(total, ROWS)
    largest = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for step in range(steps):
        column = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        largest = tl.maximum(largest, tl.abs(load_floats(stack, row, column, column < columns)))
    unit = or_one(tl.max(largest, 1, keep_dims=True))
    squares = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for step in range(steps):
        column = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        x = load_floats(stack, row, column, column < columns) / unit
        squares += x * x
    tl.store(sizes + 2 * row, unit, mask=exists)
    tl.store(sizes + 2 * row + 1, or_one(tl.sum(squares, 1, keep_dims=True) / columns), mask=exists)


@triton.jit(do_not_specialize=SIZES)
def column_moments(
    weight: tl.tensor,
    sizes: tl.tensor,
    moments: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`moments` [experts, 2, columns] gets each column's sum of squares and its kurtosis, once the
    rows have one size. The grid is (experts, tiles of columns)."""
    stack = (weight, expert_stride, row_stride, column_stride, rows, columns)
    expert = tl.program_id(0).to(tl.int64)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    seconds = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    fourths = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for step in range(steps):
        own = (step * ROWS + tl.arange(0, ROWS))[:, None]
        row = expert * rows + tl.minimum(own, rows - 1)
        x = load_floats(stack, row, column, (own < rows) & (column < columns))
        x /= tl.load(sizes + 2 * row)
        square = x * x / tl.load(sizes + 2 * row + 1)
        seconds += square
        fourths += square * square
    second, fourth = tl.sum(seconds, 0, keep_dims=True), tl.sum(fourths, 0, keep_dims=True)
    where = moments + 2 * expert * columns + column
    tl.store(where, second, mask=column < columns)
    tl.store(where + columns, fourth / or_one(second * second), mask=column < columns)


@triton.jit(do_not_specialize=["columns", "total"])
def column_hints(
    moments: tl.tensor,
    ordered: tl.tensor,
    means: tl.tensor,
    column_scale: tl.tensor,
    importance: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    RULES: tl.constexpr,
    HAS_COLUMN_SCALE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Both results are [experts, columns]. `ordered` is `moments` sorted along the columns, and
    `means` their mean. A format without a column scale gets ones."""
    index, exists = own_items(total, COLUMNS)
    expert, middle = index // columns, (columns - 1) // 2
    first = 2 * expert * columns
    mean = or_one(tl.load(means + 2 * expert))
    own, least = moments + first + index % columns, RULES.smallest_column_scale
    spread = tl.maximum(tl.sqrt_rn(tl.load(own) / mean), least)
    size = spread / tl.maximum(tl.sqrt_rn(tl.load(ordered + first + middle) / mean), least)
    usual_kurtosis = or_one(tl.load(ordered + first + columns + middle))
    tails = tl.maximum(tl.load(own + columns) / usual_kurtosis, 1.0)
    cost = tails * tails * tl.sqrt_rn(tails) * tl.maximum(size * size * size, 1 / tl.sqrt_rn(size))
    cost = tl.minimum(cost, RULES.most_importance)
    if HAS_COLUMN_SCALE:
        scale = spread.to(tl.float16).to(tl.float32)
    else:
        scale, cost = tl.full(spread.shape, 1.0, tl.float32), cost / (spread * spread)
    tl.store(column_scale + index, scale, mask=exists)
    tl.store(importance + index, cost, mask=exists)
