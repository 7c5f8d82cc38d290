"""One row of input against a weight, in a single launch."""

import triton
import triton.language as tl

from .decode import cut, half_values, load_words
from .grids import group_of, load_grid, load_halves, load_row_scale
from .numbers import INTERPRETED, widen
from .outputs import store_products, weight_rows
from .short_dots import code_words, short_dot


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


@triton.jit
def _float_dot(
    values: tl.tuple,
    inputs: tl.tuple,
    zero: tl.tensor,
    FIRST: tl.constexpr,
    RUN: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    """`short_dot` in float32, for any format."""
    # This is a chain of fused multiply-adds. `tl.sum` would take 50% more instructions.
    sums = tl.full(zero.shape, 0.0, tl.float32)
    input_sum = tl.full((1, zero.shape[1]), 0.0, tl.float32)
    for k in tl.static_range(FIRST, FIRST + RUN):
        term = tl.reshape(inputs[k], input_sum.shape)
        sums += tl.reshape(values[k], zero.shape).to(tl.float32) * term
        input_sum += term
    if CODE.has_zeros:
        sums -= zero * (input_sum * (1.0 / CODE.gain))
    return sums


@triton.jit
def add_step(
    total: tl.tensor,
    inputs: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    grid_row: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    CODE: tl.constexpr,
    MAY_ROUND: tl.constexpr,
) -> tl.tensor:
    """Add one step's products to `total` [rows, threads], which lacks CODE.gain and any scale of
    a row. `inputs` is float32 [threads, columns of each], from column `start` on. `grid_row` has
    the row of each entry of `total`. MAY_ROUND says that 16 bits are enough for the inputs."""
    THREADS: tl.constexpr = inputs.shape[0]
    SPAN: tl.constexpr = inputs.shape[1]
    RUN: tl.constexpr = min(CODE.run, SPAN)
    HAS_DOTS: tl.constexpr = INTERPRETED or tl.target_info.is_cuda()
    IS_SHORT: tl.constexpr = (MAY_ROUND and HAS_DOTS) and (CODE.low == 4 and not CODE.is_float)
    if IS_SHORT:
        codes = code_words(low, high, THREADS, CODE)
    else:
        codes = cut(tl.reshape(half_values(low, high, CODE), (grid_row.shape[0], SPAN)), SPAN)
    terms = cut(inputs, SPAN)
    first = start + tl.arange(0, grid_row.shape[0]) % THREADS * SPAN
    for run in tl.static_range(0, SPAN, RUN):
        group = group_of(first + run, columns, CODE)
        scale, zero = load_grid(scales, zeros, grid_row, group, groups, None, CODE)
        if IS_SHORT:
            sums = short_dot(codes, terms, tl.reshape(zero, total.shape), run, RUN, CODE)
        else:
            sums = _float_dot(codes, terms, tl.reshape(zero, total.shape), run, RUN, CODE)
        total += sums * tl.reshape(scale, total.shape)
    return total


@triton.jit
def one_row_sums(
    x: tl.tensor,
    qweight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    column_scale: tl.tensor,
    expert: tl.tensor,
    scale_row: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    CODE: tl.constexpr,
    GATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAY_ROUND: tl.constexpr,
) -> tl.tensor:
    """The float32 products [OUTPUTS] of the row at `x` with one tile of an expert's rows. The
    column scale is number `scale_row` of the stack's."""
    THREADS: tl.constexpr = COLUMNS * CODE.low // (32 * CODE.alignment)
    words = words // CODE.alignment * CODE.alignment  # tells the compiler that wide loads are safe
    row = weight_rows(tile * OUTPUTS + tl.arange(0, OUTPUTS), expert, outputs, GATE)
    # Scales are loaded as a flat vector, so that the compiler gives them the weights' layout.
    i = tl.arange(0, OUTPUTS * THREADS)
    grid_row = weight_rows(tile * OUTPUTS + i // THREADS, expert, outputs, GATE)
    total = tl.full((OUTPUTS, THREADS), 0.0, tl.float32)
    for step in range(steps):
        start = step * COLUMNS
        inputs = _load_inputs(
            x, column_scale, scale_row, start, columns, THREADS, COLUMNS // THREADS
        )
        low, high = load_words(qweight + row * words, step, words, COLUMNS, CODE, True)
        total = add_step(
            total,
            inputs,
            low,
            high,
            scales,
            zeros,
            grid_row,
            start,
            columns,
            groups,
            CODE,
            MAY_ROUND,
        )
    result = tl.sum(total, 1)
    if CODE.row_scale_bytes > 0:
        result *= load_row_scale(scales, row, groups, CODE)
    return result * CODE.gain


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
    MAY_ROUND: tl.constexpr,
) -> None:
    """Result row s takes `tiles` programs, and reads x[s // repeat] and expert ids[s]."""
    tile, assignment = tl.program_id(0) % tiles, (tl.program_id(0) // tiles).to(tl.int64)
    expert = tl.full((), 0, tl.int64) if ids is None else tl.load(ids + assignment)
    is_routed = (expert >= 0) & (expert < experts)
    result = tl.full((OUTPUTS,), 0.0, tl.float32)
    if is_routed:
        x += assignment // repeat * columns
        result = one_row_sums(
            x,
            qweight,
            scales,
            zeros,
            column_scale,
            expert,
            expert,
            tile,
            outputs,
            columns,
            words,
            groups,
            steps,
            CODE,
            GATE,
            OUTPUTS,
            COLUMNS,
            MAY_ROUND,
        )
    one = tl.arange(0, 1)
    has_bias = tl.where(is_routed, has_bias, 0)
    store_products(
        result[None, :],
        out,
        bias,
        has_bias,
        expert,
        assignment + one,
        one == 0,
        tile,
        outputs,
        GATE,
    )
