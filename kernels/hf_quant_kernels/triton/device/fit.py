"""The range search's inner loop. `reference/fit.py` defines it, and explains its steps.

A program takes ROWS groups, and reads them COLUMNS values at a time in each of its many passes.
After the first pass they come from the cache. So one compiled kernel serves every group size.
"""

import triton
import triton.language as tl

from .numbers import round_to_element, round_to_integer, widen


@triton.jit
def _load(source: tl.tuple, step: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Some values of each group, and their importance, which is 0 past a group's end.

    `source` has the groups' addresses [groups, 1], their stride, the addresses of their column
    scales or None, those of their importance, and their sizes.
    """
    values, stride, divisors, importance, size = source
    column = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = column < size
    x = widen(tl.load(values + column.to(tl.int64) * stride, mask=inside, other=0.0))
    if divisors is not None:
        x /= tl.load(divisors + column, mask=inside, other=1.0)
    return x, tl.load(importance + column, mask=inside, other=0.0)


@triton.jit
def nearest(exact: tl.tensor, element: tl.tuple, IS_FLOAT: tl.constexpr) -> tl.tensor:
    """The nearest values of an element: (lowest, highest, mantissa bits, exponent bias)."""
    lowest, highest, mantissa_bits, exponent_bias = element
    exact = tl.minimum(tl.maximum(exact, lowest), highest)
    if IS_FLOAT:
        rounded = round_to_element(exact, mantissa_bits, exponent_bias)
    else:
        rounded = round_to_integer(exact)
    return rounded


@triton.jit
def _round(x: tl.tensor, grid: tl.tuple, element: tl.tuple, IS_FLOAT: tl.constexpr) -> tl.tensor:
    """The grid's values that are nearest to x, in steps of its scale from its offset."""
    scale, offset, zero = grid
    exact = tl.where(scale > 0, (x - offset) / scale, 0.0) + zero
    return nearest(exact, element, IS_FLOAT) - zero


@triton.jit
def _sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def best_grid(
    source: tl.tuple,
    element: tl.tuple,
    starts: tl.tensor,
    count: tl.tensor,
    rounds: tl.tensor,
    steps: tl.tensor,
    IS_FLOAT: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    WHOLE_ZEROS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """Each group's scale and offset, and its lowest and highest value with 0 among them."""
    FITS_OFFSET: tl.constexpr = not SYMMETRIC and not WHOLE_ZEROS
    ROWS: tl.constexpr = source[0].shape[0]
    top = element[1]
    empty_tile, nothing = (
        tl.full((ROWS, COLUMNS), 0.0, tl.float32),
        tl.full((ROWS, 1), 0.0, tl.float32),
    )

    lows, highs, weights = empty_tile, empty_tile, empty_tile
    for step in range(steps):
        x, weight = _load(source, step, COLUMNS)
        lows, highs, weights = tl.minimum(lows, x), tl.maximum(highs, x), weights + weight
    low, high = tl.min(lows, 1, keep_dims=True), tl.max(highs, 1, keep_dims=True)
    absmax, all_weight = tl.maximum(-low, high), _sum(weights)
    unit = tl.where(absmax > 0, absmax, 1.0)
    extremes = (low, high)
    low, high, mean_x = low / unit, high / unit, nothing
    if FITS_OFFSET:
        sums = empty_tile
        for step in range(steps):
            x, weight = _load(source, step, COLUMNS)
            sums += x / unit * weight
        mean_x = _sum(sums) / all_weight

    best_error, best_scale, best_offset = nothing + float("inf"), nothing, nothing
    for start in range(count):
        low_factor, high_factor = tl.load(starts + 2 * start), tl.load(starts + 2 * start + 1)
        scale, offset, zero = nothing + high_factor / top, nothing, nothing
        if not SYMMETRIC:
            scale = (high * high_factor - low * low_factor) / top
            if WHOLE_ZEROS:
                zero = round_to_integer(tl.where(scale > 0, -low * low_factor / scale, 0.0))
            else:
                offset = low * low_factor
        # These hold the grid of the last rounding. If they began as `scale` and `offset`, Triton's
        # compiler would wrongly conclude that the loop leaves them unchanged.
        rounded_scale, rounded_offset = nothing, nothing
        for _ in range(rounds):
            rounded_scale, rounded_offset = scale, offset
            # Sums are taken around a guess at the values' mean, so that one pass loses no digits.
            guess = tl.where(scale > 0, (mean_x - offset) / scale, 0.0)
            sums, squares, products = empty_tile, empty_tile, empty_tile
            for step in range(steps):
                x, weight = _load(source, step, COLUMNS)
                x /= unit
                centred = _round(x, (scale, offset, zero), element, IS_FLOAT) - guess
                sums += weight * centred
                squares += weight * centred * centred
                products += weight * centred * (x - mean_x)
            shift = _sum(sums) / all_weight if FITS_OFFSET else nothing
            spread, mean = _sum(squares) / all_weight - shift * shift, guess + shift
            varies = spread > 1e-5 * (spread + mean * mean)
            scale = tl.where(varies, _sum(products) / all_weight / spread, scale)
            offset = mean_x - scale * mean if FITS_OFFSET else nothing
        errors = empty_tile
        for step in range(steps):
            x, weight = _load(source, step, COLUMNS)
            x /= unit
            values = _round(x, (rounded_scale, rounded_offset, zero), element, IS_FLOAT)
            miss = values * scale + offset - x
            errors += weight * miss * miss
        error = _sum(errors)
        better = error < best_error
        best_error = tl.where(better, error, best_error)
        best_scale = tl.where(better, scale, best_scale)
        best_offset = tl.where(better, offset - zero * scale, best_offset)
    return best_scale * absmax, best_offset * absmax, extremes


@triton.jit(
    do_not_specialize=[
        *("total", "per_row", "size", "mantissa_bits", "exponent_bias", "count", "rounds", "steps")
    ]
)
def fit_grids(
    groups: tl.tensor,
    importance: tl.tensor,
    numbers: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    size: tl.tensor,
    mantissa_bits: tl.tensor,
    exponent_bias: tl.tensor,
    count: tl.tensor,
    rounds: tl.tensor,
    steps: tl.tensor,
    IS_FLOAT: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    WHOLE_ZEROS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`numbers` holds the element's lowest and highest value, then `count` pairs of factors."""
    index = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    group = tl.minimum(index, total - 1)
    source = (groups + group * size, 1, None, importance + group % per_row * size, size)
    element = (tl.load(numbers), tl.load(numbers + 1), mantissa_bits, exponent_bias)
    scale, offset, _ = best_grid(
        source,
        element,
        numbers + 2,
        count,
        rounds,
        steps,
        IS_FLOAT,
        SYMMETRIC,
        WHOLE_ZEROS,
        COLUMNS,
    )
    tl.store(scales + index, scale, mask=index < total)
    tl.store(offsets + index, offset, mask=index < total)
