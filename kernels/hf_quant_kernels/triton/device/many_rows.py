"""Several rows of prepared input against a weight, on matrix units.

It computes W @ x.T, because Hopper takes only the left operand from registers, and so that 16
rows fill a tile. Codes enter the product unscaled, and exact; each run's result is scaled in
float32. `Feed.scales_first` is the exception.
"""

import triton
import triton.language as tl

from .decode import (
    byte_values,
    cut,
    for_each_word,
    half_values,
    line_up,
    load_words,
    values_on_grid,
)
from .grids import (
    grid_of_bytes,
    group_of,
    load_grid,
    load_or_zero,
    load_row_scale,
    load_step_bytes,
    load_step_grid,
)
from .numbers import half_dot, integer_dot
from .outputs import store_products, weight_rows
from .prepare import dot_order
from .routing import find_rows, tile_position


@triton.jit
def _load_grids(
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    CODE: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """For each run of a step, the scales and the zeros of `row`: [rows, 1]."""
    if CODE.grid_alignment > 1 and CODE.group_size == RUN:
        # One load of four bytes or more, which the pipeline can start several steps ahead.
        scale, zero = load_step_grid(scales, zeros, row, step, columns, groups, RUNS, RUN, CODE)
        run_scales, run_zeros = cut(scale, RUNS), cut(zero, RUNS)
    else:
        run_scales, run_zeros = (), ()
        for run in tl.static_range(RUNS):
            group = group_of((step * RUNS + run) * RUN, columns, CODE)
            scale, zero = load_grid(scales, zeros, row, group, groups, None, CODE)
            run_scales += (scale[:, None],)
            run_zeros += (zero[:, None],)
    return run_scales, run_zeros


@triton.jit
def _run_product(
    values: tl.tensor,
    inputs: tl.tensor,
    mask: tl.tensor,
    width: tl.tensor,
    FEED: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
) -> tl.tensor:
    if FEED.is_int8:
        sums = tl.full((values.shape[0], inputs.shape[1]), 0, tl.int32)
        result = integer_dot(values, load_or_zero(inputs, mask), sums, IN_FLOAT32).to(tl.float32)
    else:
        result = tl.full((values.shape[0], inputs.shape[1]), 0.0, tl.float32)
        if FEED.planes == 2:
            result = half_dot(values, load_or_zero(inputs + width, mask), result)
        result = half_dot(values, load_or_zero(inputs, mask), result)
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
    IN_FLOAT32: tl.constexpr,
    ROUTE: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The grid is (tiles, parts of K), and `out` is [rows, parts, outputs].

    Prepared rows are padded with zeros to the last step of the last part.
    """
    UNITS: tl.constexpr = COLUMNS // FEED.unit
    RUNS: tl.constexpr = FEED.unit // FEED.run
    STEP_RUNS: tl.constexpr = UNITS * RUNS
    row_tile, tile = tile_position(row_tiles, tl.num_programs(0) // row_tiles)
    expert, row, exists = find_rows(row_tile, routes, order, experts, rows, ROWS, ROUTE, GROUPS)
    part = tl.program_id(1)
    words = words // CODE.alignment * CODE.alignment  # tells the compiler that wide loads are safe
    total = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    if expert < experts:
        weight_row = weight_rows(tile * OUTPUTS + tl.arange(0, OUTPUTS), expert, outputs, GATE)
        source = tl.where(exists, row // repeat, 0)
        runs = steps * tl.num_programs(1) * (UNITS * RUNS) if FEED.has_sums else 0
        k = tl.arange(0, FEED.unit)
        inputs = prepared + source[None, :] * (FEED.planes * width) + k[:, None]
        # Where a run is too short for a matrix instruction, the other runs' inputs are masked.
        run_of = k // (FEED.held * FEED.lanes) % 4 * RUNS // 4
        if CODE.row_scale_bytes > 0:
            early = load_step_bytes(
                scales, zeros, weight_row, part * steps, columns, groups, STEP_RUNS, FEED.run, CODE
            )
        for i in tl.range(steps, num_stages=STAGES):
            step = part * steps + i
            low, high = load_words(qweight + weight_row * words, step, words, COLUMNS, CODE)
            lows, highs = cut(low, UNITS), cut(line_up(low, high, CODE), UNITS)
            if CODE.row_scale_bytes > 0:
                scale, zero = grid_of_bytes(early, CODE)
                early = load_step_bytes(
                    scales, zeros, weight_row, step + 1, columns, groups, STEP_RUNS, FEED.run, CODE
                )
                unit_scales = cut(for_each_word(scale, low.shape[1]), UNITS)
                unit_zeros = cut(for_each_word(zero, low.shape[1]), UNITS)
                run_scales, run_zeros = cut(scale, UNITS * RUNS), cut(zero, UNITS * RUNS)
            else:
                run_scales, run_zeros = _load_grids(
                    scales, zeros, weight_row, step, columns, groups, UNITS * RUNS, FEED.run, CODE
                )
            if FEED.has_sums:
                at = source[:, None] * runs + step * (UNITS * RUNS) + tl.arange(0, UNITS * RUNS)
                run_sums = cut(tl.load(statistics + at), UNITS * RUNS)
            for unit in tl.static_range(UNITS):
                low, high = lows[unit], highs[unit]
                if FEED.is_int8:
                    values = byte_values(low, high, CODE)
                elif CODE.is_compact or FEED.scales_first:
                    scale, zero = unit_scales[unit], unit_zeros[unit]
                    values = values_on_grid(low, high, scale, zero, CODE, FEED)
                else:
                    values = half_values(low, high, CODE)
                values = dot_order(values, FEED)
                start = step * COLUMNS + unit * FEED.unit
                if FEED.scales_first:
                    total = half_dot(values, tl.load(inputs + start), total)
                else:
                    for run in tl.static_range(RUNS):
                        mask = None if RUNS == 1 else run_of[:, None] == run
                        sums = _run_product(values, inputs + start, mask, width, FEED, IN_FLOAT32)
                        if FEED.has_sums:
                            input_sums = tl.trans(run_sums[unit * RUNS + run])
                            if FEED.is_int8 and CODE.byte_offset != 0:
                                sums -= CODE.byte_offset * input_sums
                            if CODE.has_zeros:
                                sums -= run_zeros[unit * RUNS + run] * input_sums
                        total += sums * run_scales[unit * RUNS + run]
        if CODE.row_scale_bytes > 0:
            total *= load_row_scale(scales, weight_row, groups, CODE)[:, None]
        row_scale = tl.load(statistics + tl.cast(prepared_rows, tl.int64) * runs + source)
        total = total * FEED.gain * row_scale[None, :]
    has_bias = tl.where((expert < experts) & (part == 0), has_bias, 0)
    row = row * tl.num_programs(1) + part
    store_products(tl.trans(total), out, bias, has_bias, expert, row, exists, tile, outputs, GATE)
