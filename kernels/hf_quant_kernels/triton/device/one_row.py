"""One row of input against a weight, in float32, in a single launch."""

import triton
import triton.language as tl

from .decode import group_of, half_values, load_grid, load_halves, load_words
from .numbers import widen
from .outputs import store_products, weight_rows


@triton.jit(
    do_not_specialize=["has_bias", "experts", "repeat", "tiles", "words", "groups", "steps"]
)
def one_row(
    x: tl.tensor,
    qweight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    column_scale: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    experts: tl.tensor,
    repeat: tl.tensor,
    tiles: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    CODE: tl.constexpr,
    GATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Result row s takes `tiles` programs, and reads x[s // repeat] and expert ids[s]."""
    # A run is what one thread loads, at most, so that its sum needs no other thread.
    RUN: tl.constexpr = min(CODE.run, 32 * CODE.alignment // CODE.low)
    RUNS: tl.constexpr = COLUMNS // RUN
    tile, slot = tl.program_id(0) % tiles, (tl.program_id(0) // tiles).to(tl.int64)
    expert = tl.full((), 0, tl.int64) if ids is None else tl.load(ids + slot)
    is_routed = (expert >= 0) & (expert < experts)
    words = words // CODE.alignment * CODE.alignment  # tells the compiler that wide loads are safe
    total = tl.full((OUTPUTS, RUNS), 0.0, tl.float32)
    if is_routed:
        row = weight_rows(tile, expert, outputs, OUTPUTS, GATE)
        x += slot // repeat * columns
        for step in range(steps):
            low, high = load_words(qweight + row * words, step, words, COLUMNS, CODE)
            first = step * COLUMNS + tl.arange(0, RUNS) * RUN
            index = row[:, None] * groups + group_of(first, columns, CODE)[None, :]
            scale, zero = load_grid(scales, zeros, index, CODE)
            column = step * COLUMNS + tl.arange(0, COLUMNS)
            inputs = widen(tl.load(x + column, mask=column < columns, other=0.0))
            if column_scale is not None:
                inputs *= load_halves(column_scale, expert * columns + column, column < columns)
            inputs = tl.reshape(inputs, (1, RUNS, RUN))
            values = tl.reshape(half_values(low, high, CODE).to(tl.float32), (OUTPUTS, RUNS, RUN))
            sums = tl.sum(values * inputs, 2)
            if CODE.has_zeros:
                sums -= zero * tl.sum(inputs, 2)
            total += sums * scale
    one = tl.arange(0, 1)
    has_bias = tl.where(is_routed, has_bias, 0)
    result = tl.sum(total, 1)[None, :]
    store_products(result, out, bias, has_bias, expert, slot + one, one == 0, tile, outputs, GATE)
