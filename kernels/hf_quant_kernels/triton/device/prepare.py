"""The pass over the activations that precedes a product on matrix units.

It applies the column scale, and gives each row a scale of its own. That scale is what lets one
float16 kernel serve every dtype: nothing overflows, bfloat16 fits exactly, and float32 becomes the
sum of two float16 planes. Columns leave in the order in which weights are cheapest to decode.
"""

import triton
import triton.language as tl

from .grids import load_halves
from .numbers import as_float, clamp, magnitude_bits, narrow, widen


@triton.jit
def dot_order(tile: tl.tensor, FEED: tl.constexpr) -> tl.tensor:
    """Permute each `FEED.unit` columns. A product is unchanged if both operands pass through here.

    A matrix instruction spreads a row over four threads, `FEED.held` registers at a time. In this
    order each thread needs only codes of its own words, and a register only one mask.
    """
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    if FEED.fields > 1:
        tile = tl.reshape(
            tile, (ROWS, COLUMNS // (FEED.lanes * FEED.fields), FEED.lanes, FEED.fields)
        )
        tile = tl.permute(tile, (0, 1, 3, 2))
    HELD: tl.constexpr = FEED.held * FEED.lanes
    tile = tl.reshape(tile, (ROWS, COLUMNS // FEED.unit, 4, FEED.unit // (4 * HELD), HELD))
    return tl.reshape(tl.permute(tile, (0, 1, 3, 2, 4)), (ROWS, COLUMNS))


@triton.jit
def _load_inputs(
    x: tl.tensor,
    column_scale: tl.tensor,
    source: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    inside = (column < columns)[None, :]
    inputs = widen(tl.load(x + source[:, None] * columns + column[None, :], mask=inside, other=0.0))
    if column_scale is not None:
        inputs *= load_halves(column_scale, expert[:, None] * columns + column[None, :], inside)
    return inputs


@triton.jit(do_not_specialize=["experts", "repeat", "rows", "steps"])
def prepare(
    x: tl.tensor,
    column_scale: tl.tensor,
    ids: tl.tensor,
    prepared: tl.tensor,
    statistics: tl.tensor,
    experts: tl.tensor,
    repeat: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    steps: tl.tensor,
    FEED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write `prepared` [rows, planes, width] and the float32 `statistics`.

    Those are the sums that zero points multiply, [rows, runs], if any; then the rows' scales.
    """
    runs = width // FEED.run if FEED.has_sums else 0
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = row < rows
    loaded = tl.minimum(row, rows - 1)
    source = loaded // repeat
    expert = row * 0 if ids is None else tl.load(ids + loaded)
    expert = tl.minimum(tl.maximum(expert, 0), experts - 1)
    largest = tl.full((ROWS, COLUMNS), 0, tl.int32)
    for step in range(steps):
        column = step * COLUMNS + tl.arange(0, COLUMNS)
        inputs = _load_inputs(x, column_scale, source, expert, column, columns)
        largest = tl.maximum(largest, magnitude_bits(inputs))
    top = tl.max(largest, 1)
    if FEED.is_int8:
        scale = tl.math.div_rn(as_float(top), tl.full((ROWS,), 127.0, tl.float32))
        scale = tl.where(top < 0x7F800000, scale, float("nan"))
    else:
        exponent = tl.maximum((top >> 23) - 14, 1)  # scales the row's maximum to under 2**15
        scale = as_float(exponent << 23)
        inverse = as_float((254 - exponent) << 23)
    tl.store(statistics + tl.cast(rows, tl.int64) * runs + row, scale, mask=exists)

    for step in range(steps):
        column = step * COLUMNS + tl.arange(0, COLUMNS)
        inputs = _load_inputs(x, column_scale, source, expert, column, columns)
        where = prepared + row[:, None] * (FEED.planes * width) + column[None, :]
        inside = exists[:, None] & (column < width)[None, :]
        if FEED.is_int8:
            inputs = tl.where(scale[:, None] > 0, tl.math.div_rn(inputs, scale[:, None]), 0.0)
            rounded = narrow(clamp(inputs, -127.0, 127.0), tl.int8)
        else:
            inputs *= inverse[:, None]
            rounded = inputs.to(tl.float16)
        tl.store(where, dot_order(rounded, FEED) if FEED.unit > 0 else rounded, mask=inside)
        if FEED.planes == 2:
            rest = (inputs - rounded.to(tl.float32)).to(tl.float16)
            tl.store(where + width, dot_order(rest, FEED), mask=inside)
        else:
            inputs = rounded.to(tl.float32)
        if FEED.has_sums:
            sums = tl.sum(tl.reshape(inputs, (ROWS, COLUMNS // FEED.run, FEED.run)), 2)
            run = step * (COLUMNS // FEED.run) + tl.arange(0, COLUMNS // FEED.run)
            at = statistics + row[:, None] * runs + run[None, :]
            tl.store(at, sums * (1.0 / FEED.gain), mask=exists[:, None] & (run < runs)[None, :])
