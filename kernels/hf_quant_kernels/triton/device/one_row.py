"""One row of input against a weight, in float32, in a single launch."""

import triton
import triton.language as tl

from .decode import cut, half_values, load_words
from .grids import group_of, load_grid, load_halves, load_row_scale
from .numbers import widen
from .outputs import store_products, weight_rows


@triton.jit
def _load_inputs(
    x: tl.tensor,
    column_scale: tl.tensor,
    expert: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    THREADS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Inputs [THREADS, SPAN] from column `start` on. They are loaded in an order that leaves each
    thread with the columns of its own weights."""
    PIECE: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    i = tl.arange(0, THREADS * SPAN)
    column = start + i // PIECE % THREADS * SPAN + i // (PIECE * THREADS) * PIECE + i % PIECE
    inputs = widen(tl.load(x + column, mask=column < columns, other=0.0))
    if column_scale is not None:
        inputs *= load_halves(column_scale, expert * columns + column, column < columns)
    inputs = tl.permute(tl.reshape(inputs, (SPAN // PIECE, THREADS, PIECE)), (1, 0, 2))
    return tl.reshape(inputs, (THREADS, SPAN))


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
    SPAN: tl.constexpr = 32 * CODE.alignment // CODE.low  # the columns in one thread's load
    THREADS: tl.constexpr = COLUMNS // SPAN
    RUN: tl.constexpr = min(CODE.run, SPAN)
    tile, assignment = tl.program_id(0) % tiles, (tl.program_id(0) // tiles).to(tl.int64)
    expert = tl.full((), 0, tl.int64) if ids is None else tl.load(ids + assignment)
    is_routed = (expert >= 0) & (expert < experts)
    words = words // CODE.alignment * CODE.alignment  # tells the compiler that wide loads are safe
    total = tl.full((OUTPUTS, THREADS), 0.0, tl.float32)
    if is_routed:
        row = weight_rows(tile * OUTPUTS + tl.arange(0, OUTPUTS), expert, outputs, GATE)
        x += assignment // repeat * columns
        # Scales are loaded as a flat vector, so that the compiler gives them the weights' layout.
        i = tl.arange(0, OUTPUTS * THREADS)
        grid_row = weight_rows(tile * OUTPUTS + i // THREADS, expert, outputs, GATE)
        for step in range(steps):
            low, high = load_words(qweight + row * words, step, words, COLUMNS, CODE, True)
            values = cut(tl.reshape(half_values(low, high, CODE), (OUTPUTS * THREADS, SPAN)), SPAN)
            start = step * COLUMNS
            inputs = cut(_load_inputs(x, column_scale, expert, start, columns, THREADS, SPAN), SPAN)
            for run in tl.static_range(0, SPAN, RUN):
                group = group_of(start + i % THREADS * SPAN + run, columns, CODE)
                scale, zero = load_grid(scales, zeros, grid_row, group, groups, None, CODE)
                # This is a chain of fused multiply-adds. `tl.sum` would take 50% more instructions.
                sums = tl.full((OUTPUTS, THREADS), 0.0, tl.float32)
                input_sum = tl.full((1, THREADS), 0.0, tl.float32)
                for k in tl.static_range(run, run + RUN):
                    term = tl.reshape(inputs[k], (1, THREADS))
                    sums += tl.reshape(values[k], (OUTPUTS, THREADS)).to(tl.float32) * term
                    input_sum += term
                if CODE.has_zeros:
                    sums -= tl.reshape(zero, (OUTPUTS, THREADS)) * (input_sum * (1.0 / CODE.gain))
                total += sums * tl.reshape(scale, (OUTPUTS, THREADS))
        if CODE.is_compact:
            total *= tl.reshape(load_row_scale(scales, grid_row, groups), (OUTPUTS, THREADS))
    one = tl.arange(0, 1)
    has_bias = tl.where(is_routed, has_bias, 0)
    result = tl.sum(total, 1)[None, :] * CODE.gain
    store_products(
        result, out, bias, has_bias, expert, assignment + one, one == 0, tile, outputs, GATE
    )
