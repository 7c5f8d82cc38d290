"""Several rows of prepared input against a weight, on matrix units.

It computes W @ x.T, because Hopper takes only the left operand from registers, and so that 16
rows fill a tile. Codes enter the product unscaled, and exact; each run's result is scaled in
float32.
"""

import triton
import triton.language as tl

from .decode import byte_values, group_of, half_values, load_grid, load_words
from .outputs import store_products, weight_rows
from .prepare import dot_order
from .routing import find_rows, tile_position


@triton.jit
def _cut(words: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """[rows, words] as PIECES consecutive slices."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    pieces: tl.tuple = (words,)
    for level in tl.static_range(3):
        if PIECES > 1 << level:
            halves: tl.tuple = ()
            for i in tl.static_range(1 << level):
                pair = tl.permute(tl.reshape(pieces[i], (ROWS, 2, WORDS >> level + 1)), (0, 2, 1))
                left, right = tl.split(pair)
                halves += (left, right)
            pieces = halves
    return pieces


@triton.jit
def _load_inputs(inputs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(inputs) if mask is None else tl.load(inputs, mask=mask, other=0)


@triton.jit
def _run_product(
    values: tl.tensor, inputs: tl.tensor, mask: tl.tensor, width: tl.tensor, FEED: tl.constexpr
) -> tl.tensor:
    if FEED.is_int8:
        sums = tl.dot(values, _load_inputs(inputs, mask), out_dtype=tl.int32)
        result = sums.to(tl.float32)
    elif FEED.planes == 2:
        result = tl.dot(values, _load_inputs(inputs + width, mask))
        result = tl.dot(values, _load_inputs(inputs, mask), result)
    else:
        result = tl.dot(values, _load_inputs(inputs, mask))
    return result


@triton.jit(
    do_not_specialize=[
        *("has_bias", "experts", "repeat", "rows", "prepared_rows", "row_tiles"),
        *("columns", "words", "groups", "steps"),
    ]
)
def many_rows(
    prepared: tl.tensor,
    statistics: tl.tensor,
    qweight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    routes: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    experts: tl.tensor,
    repeat: tl.tensor,
    rows: tl.tensor,
    prepared_rows: tl.tensor,
    row_tiles: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    CODE: tl.constexpr,
    FEED: tl.constexpr,
    GATE: tl.constexpr,
    ROUTE: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (tiles, parts of K), and `out` is [rows, parts, outputs].

    Prepared rows are padded with zeros to the last step of the last part.
    """
    UNITS: tl.constexpr = COLUMNS // FEED.unit
    RUNS: tl.constexpr = FEED.unit // FEED.run
    row_tile, tile = tile_position(row_tiles, tl.num_programs(0) // row_tiles)
    expert, row, exists = find_rows(row_tile, routes, order, experts, rows, ROWS, ROUTE, GROUPS)
    part = tl.program_id(1)
    words = words // CODE.alignment * CODE.alignment  # tells the compiler that wide loads are safe
    total = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    if expert < experts:
        weight_row = weight_rows(tile, expert, outputs, OUTPUTS, GATE)
        source = tl.where(exists, row // repeat, 0)
        k = tl.arange(0, FEED.unit)
        inputs = prepared + source[None, :] * (FEED.planes * width) + k[:, None]
        # Where a run is too short for a matrix instruction, the other runs' inputs are masked.
        run_of = k // (FEED.held * FEED.lanes) % 4 * RUNS // 4
        for i in range(steps):
            step = part * steps + i
            low, high = load_words(qweight + weight_row * words, step, words, COLUMNS, CODE)
            lows, highs = _cut(low, UNITS), _cut(high, UNITS)
            for unit in tl.static_range(UNITS):
                if FEED.is_int8:
                    values = dot_order(byte_values(lows[unit], highs[unit], CODE), FEED)
                else:
                    values = dot_order(half_values(lows[unit], highs[unit], CODE), FEED)
                start = step * COLUMNS + unit * FEED.unit
                for run in tl.static_range(RUNS):
                    first = start + run * FEED.run
                    index = weight_row * groups + group_of(first, columns, CODE)
                    scale, zero = load_grid(scales, zeros, index, CODE)
                    mask = None if RUNS == 1 else run_of[:, None] == run
                    sums = _run_product(values, inputs + start, mask, width, FEED)
                    if FEED.has_sums:
                        at = (1 + first // FEED.run).to(tl.int64) * prepared_rows
                        input_sums = tl.load(statistics + at + source)
                        if FEED.is_int8:
                            sums -= CODE.byte_offset * input_sums[None, :]
                        if CODE.has_zeros:
                            sums -= zero[:, None] * input_sums[None, :]
                    total += sums * scale[:, None]
        total *= tl.load(statistics + source)[None, :]
    has_bias = tl.where((expert < experts) & (part == 0), has_bias, 0)
    row = row * tl.num_programs(1) + part
    store_products(tl.trans(total), out, bias, has_bias, expert, row, exists, tile, outputs, GATE)
