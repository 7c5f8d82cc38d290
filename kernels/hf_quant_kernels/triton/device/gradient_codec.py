"""The gradient codec's kernels. A program takes ROWS groups, COLUMNS values at a time.

The parameters are called `scales` here: Triton cannot launch a kernel with an argument `params`.
"""

import triton
import triton.language as tl

from ...formats.gradient_codec import SMALLEST_RADIUS
from .numbers import as_float, clamp, magnitude_bits, narrow, widen

SMALLEST = tl.constexpr(SMALLEST_RADIUS)
INFINITY_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return widen(narrow(x, DTYPE))


@triton.jit
def places(
    row: tl.tensor, exists: tl.tensor, step: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a tile in a matrix, and which of them lie inside."""
    column = (tl.cast(step, tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row * columns + column, exists & (column < columns)


@triton.jit
def load_levels(
    codes: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    index, inside = places(row, exists, step, width, COLUMNS * BITS // 8)
    code = tl.load(codes + index, mask=inside, other=0).to(tl.int32)
    if BITS == 4:
        code = tl.interleave(code >> 4, code << 28 >> 28)
    return code.to(tl.float32)


@triton.jit
def apply_scales(
    levels: tl.tensor, scales: tl.tensor, group: tl.tensor, mask: tl.tensor, CENTERED: tl.constexpr
) -> tl.tensor:
    if CENTERED:
        levels *= tl.load(scales + 2 * group, mask=mask, other=0.0)
        levels += tl.load(scales + 2 * group + 1, mask=mask, other=0.0)
    else:
        levels *= tl.load(scales + group, mask=mask, other=0.0)
    return levels


@triton.jit
def load_values(
    sources: tl.tuple,
    sizes: tl.tuple,
    x: tl.tensor,
    x_scales: tl.tensor,
    error: tl.tensor,
    step: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    CENTERED: tl.constexpr,
    REGROUPED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A tile of what is to be quantized: floats, or a sum of decoded pieces, plus the error."""
    row, source, exists = sources
    groups, columns, width, x_groups, x_columns = sizes
    index, inside = places(row, exists, step, columns, COLUMNS)
    if x_scales is None:
        x_index, _ = places(source, exists, step, columns, COLUMNS)
        values = widen(tl.load(x + x_index, mask=inside, other=0.0))
    else:
        values = tl.full(index.shape, 0.0, tl.float32)
        group, mask = row, exists
        if REGROUPED:
            group, mask = index // x_columns, inside
        for _ in range(count):
            levels = load_levels(x, source, exists, step, width, BITS, COLUMNS)
            piece = rounded(apply_scales(levels, x_scales, group, mask, CENTERED), DTYPE)
            values = rounded(values + piece, DTYPE)
            source += groups
            group += x_groups
    if error is not None:
        values = rounded(values + widen(tl.load(error + index, mask=inside, other=0.0)), DTYPE)
    return values


@triton.jit
def extremes(values: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's least and greatest value, and the bits of its largest magnitude."""
    return (
        tl.min(tl.where(inside, values, float("inf")), 1, keep_dims=True),
        tl.max(tl.where(inside, values, float("-inf")), 1, keep_dims=True),
        tl.max(tl.where(inside, magnitude_bits(values), 0), 1, keep_dims=True),
    )


@triton.jit
def store_codes(
    values: tl.tensor,
    grid: tl.tuple,
    sources: tl.tuple,
    sizes: tl.tuple,
    codes: tl.tensor,
    error: tl.tensor,
    next_error: tl.tensor,
    beta_bits: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    gain, scale, center = grid
    row, exists, columns, width = sources[0], sources[2], sizes[1], sizes[2]
    top: tl.constexpr = 2.0 ** (BITS - 1)
    code = narrow(clamp((values - center) * gain, -top, top - 1), tl.int8)
    if error is not None:
        index, inside = places(row, exists, step, columns, COLUMNS)
        beta = as_float(beta_bits)
        lost = values - rounded(code.to(tl.float32) * scale + center, DTYPE)
        kept = beta * widen(tl.load(error + index, mask=inside, other=0.0)) + (1.0 - beta) * lost
        kept = tl.where(magnitude_bits(kept) < INFINITY_BITS, kept, 0.0)
        tl.store(next_error + index, narrow(kept, next_error.dtype.element_ty), mask=inside)
    if BITS == 4:
        high, low = tl.split(tl.reshape(code, (ROWS, COLUMNS // 2, 2)))
        code = high << 4 | low & 15
    where, stored = places(row, exists, step, width, COLUMNS * BITS // 8)
    tl.store(codes + where, code, mask=stored)


@triton.jit(do_not_specialize=["beta_bits", "groups", "x_groups", "x_columns", "count", "steps"])
def quantize_groups(
    x: tl.tensor,
    x_scales: tl.tensor,
    order: tl.tensor,
    error: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    next_error: tl.tensor,
    beta_bits: tl.tensor,
    groups: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    x_groups: tl.tensor,
    x_columns: tl.tensor,
    count: tl.tensor,
    steps: tl.tensor,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    CENTERED: tl.constexpr,
    REACH: tl.constexpr,
    REGROUPED: tl.constexpr,
    LONG: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Quantize rows of x. With `x_scales`, x holds `count` pieces of `x_groups` groups to add.

    A group's first tile stays in registers. A LONG group's other tiles are read twice.
    """
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    exists = row < groups
    source = row if order is None else tl.load(order + row, mask=exists, other=0)
    sources, sizes = (row, source, exists), (groups, columns, width, x_groups, x_columns)
    first = load_values(
        sources, sizes, x, x_scales, error, 0, count, DTYPE, BITS, CENTERED, REGROUPED, COLUMNS
    )
    low, high, top = extremes(first, places(row, exists, 0, columns, COLUMNS)[1])
    if LONG:
        for step in range(1, steps):
            values = load_values(
                sources, sizes, x, x_scales, error, step, count,
                DTYPE, BITS, CENTERED, REGROUPED, COLUMNS,
            )  # fmt: skip
            lows, highs, tops = extremes(values, places(row, exists, step, columns, COLUMNS)[1])
            low, high, top = tl.minimum(low, lows), tl.maximum(high, highs), tl.maximum(top, tops)
    ones, is_finite = tl.full((ROWS, 1), 1.0, tl.float32), top < INFINITY_BITS
    nan = as_float(tl.full((ROWS, 1), NAN_BITS, tl.int32))
    if CENTERED:
        radius, center = high * 0.5 - low * 0.5, tl.where(is_finite, high * 0.5 + low * 0.5, nan)
    else:
        radius, center = as_float(top), tl.full((ROWS, 1), 0.0, tl.float32)
    # `/` is approximate on a GPU, and these results must match the reference bit for bit.
    gain = tl.where(radius < SMALLEST, ones, tl.div_rn(ones * REACH, radius))
    gain = tl.where(is_finite, gain, nan)
    scale = tl.div_rn(ones, gain)
    if CENTERED:
        tl.store(scales + 2 * row, scale, mask=exists)
        tl.store(scales + 2 * row + 1, center, mask=exists)
    else:
        tl.store(scales + row, scale, mask=exists)
    grid = (gain, scale, center)
    store_codes(
        first, grid, sources, sizes, codes, error, next_error, beta_bits, 0,
        DTYPE, BITS, ROWS, COLUMNS,
    )  # fmt: skip
    if LONG:
        for step in range(1, steps):
            values = load_values(
                sources, sizes, x, x_scales, error, step, count,
                DTYPE, BITS, CENTERED, REGROUPED, COLUMNS,
            )  # fmt: skip
            store_codes(
                values, grid, sources, sizes, codes, error, next_error, beta_bits, step,
                DTYPE, BITS, ROWS, COLUMNS,
            )  # fmt: skip


@triton.jit(do_not_specialize=["groups", "tiles"])
def dequantize_groups(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    BITS: tl.constexpr,
    CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program takes one of the `tiles` along its groups."""
    row = ((tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    exists, step = row < groups, tl.program_id(0) % tiles
    levels = load_levels(codes, row, exists, step, width, BITS, COLUMNS)
    values = apply_scales(levels, scales, row, exists, CENTERED)
    index, inside = places(row, exists, step, columns, COLUMNS)
    tl.store(out + index, narrow(values, out.dtype.element_ty), mask=inside)
