"""A few rows of input against a weight, on matrix units, in a single launch.

`many_rows` needs a launch before it to prepare the activations, and one after it to add the parts
of K. Here each program prepares what it reads, and its own warps share K between them. The operands
are bfloat16, which has float32's range, so a row needs no scale and therefore no earlier pass.
"""

import triton
import triton.language as tl

from .decode import cut, for_each_word, half_values, line_up, load_words, values_on_grid
from .grids import grid_of_bytes, load_halves, load_row_scale, load_step_bytes, load_step_grid
from .numbers import half_dot, round_to_bfloat16, widen
from .outputs import store_products, weight_rows
from .prepare import dot_order


@triton.jit
def _stack_slices(tile: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """Cut the columns into SLICES, and put each slice below the one before."""
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1] // SLICES
    slices = tl.permute(tl.reshape(tile, (ROWS, SLICES, WIDTH)), (1, 0, 2))
    return tl.reshape(slices, (SLICES * ROWS, WIDTH))


@triton.jit
def _by_slice(tile: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """Give stacked slices an axis of their own. A product gives each entry of it to one warp."""
    return tl.reshape(tile, (SLICES, tile.shape[0] // SLICES, tile.shape[1]))


@triton.jit
def _ones_like(values: tl.tensor) -> tl.tensor:
    """Ones that seem to depend on `values`. Triton picks the layout of a product's operands by
    where they come from, so both products of an input get one layout, and it is prepared once.
    LLVM then folds this to a constant."""
    return tl.minimum(tl.maximum(values.to(tl.int32), 1), 1).to(tl.float32).to(values.dtype)


@triton.jit
def _unit_product(
    values: tl.tensor,
    inputs: tl.tensor,
    zero: tl.tensor,
    sums: tl.tensor,
    CODE: tl.constexpr,
    FEED: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    """`sums + (values - zero) @ inputs.T` for each slice. The float32 inputs are rounded to
    FEED.planes bfloat16 terms, and the zero point multiplies the sum of those same terms. Compact
    values have had their zeros subtracted already."""
    values = _by_slice(dot_order(values, FEED), SLICES)
    rest = tl.permute(_by_slice(dot_order(inputs, FEED), SLICES), (0, 2, 1))
    input_sums = tl.full(sums.shape, 0.0, tl.float32)
    for _ in tl.static_range(tl.constexpr(FEED.planes)):
        plane = round_to_bfloat16(rest)
        rest -= plane.to(tl.float32)
        sums = half_dot(values, plane, sums)
        if FEED.has_sums:  # a product with ones gives these sums in the layout of the others
            input_sums = half_dot(_ones_like(values), plane, input_sums)
    if FEED.has_sums:
        sums -= _by_slice(zero * (1 / CODE.gain), SLICES) * input_sums
    return sums


@triton.jit
def _add_slices(total: tl.tensor) -> tl.tensor:
    """[slices, outputs, rows] summed to [rows, outputs]. Cutting makes Triton hand each thread all
    the terms of its sums. `tl.sum` would also shuffle them, which takes 150 more instructions."""
    SLICES: tl.constexpr = total.shape[0]
    SHAPE: tl.constexpr = (total.shape[2], total.shape[1])
    terms = cut(tl.reshape(tl.permute(total, (2, 1, 0)), (SHAPE[0] * SHAPE[1], SLICES)), SLICES)
    result = terms[0]
    for k in tl.static_range(1, SLICES):
        result += terms[k]
    return tl.reshape(result, SHAPE)


@triton.jit
def few_rows_sums(
    x: tl.tensor,
    qweight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    column_scale: tl.tensor,
    expert: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    CODE: tl.constexpr,
    FEED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> tl.tensor:
    """The float32 products [ROWS, OUTPUTS] of the int64 `row`s of x with one tile of the weight.
    `expert` skips that many times `outputs` rows of the weight, which has one column scale.

    Each step takes COLUMNS columns, and each of the SLICES warps multiplies one slice of them.
    WHOLE_STEPS says that the last step is full too, so that no load need look for a row's end.
    """
    WIDTH: tl.constexpr = COLUMNS // SLICES
    UNITS: tl.constexpr = WIDTH // FEED.unit
    RUNS: tl.constexpr = FEED.unit // FEED.run
    STEP_RUNS: tl.constexpr = COLUMNS // FEED.run
    weight_row = weight_rows(tile * OUTPUTS + tl.arange(0, OUTPUTS), expert, outputs, "")
    words = words // CODE.alignment * CODE.alignment  # tells the compiler that wide loads are safe
    # Codes are loaded with their slices already stacked. Whole rows would start in the same banks
    # of shared memory, and the threads of a warp would have to take turns to read them.
    i = tl.arange(0, SLICES * OUTPUTS)
    skipped = i // OUTPUTS * (WIDTH * (CODE.low + CODE.high) // 32)
    slices = qweight + weight_rows(tile * OUTPUTS + i % OUTPUTS, expert, outputs, "") * words
    nothing = tl.full((SLICES, OUTPUTS, ROWS), 0.0, tl.float32)
    total = nothing
    if CODE.row_scale_bytes > 0:
        early = load_step_bytes(
            scales, zeros, weight_row, 0, columns, groups, STEP_RUNS, FEED.run, CODE
        )
    for step in tl.range(steps, num_stages=STAGES):
        words_left = None if WHOLE_STEPS else (words - skipped)[:, None]
        low, high = load_words(slices + skipped, step * SLICES, words_left, WIDTH, CODE)
        lows, highs = cut(low, UNITS), cut(line_up(low, high, CODE), UNITS)
        if CODE.row_scale_bytes > 0:
            scale, zero = grid_of_bytes(early, CODE)
            early = load_step_bytes(
                scales, zeros, weight_row, step + 1, columns, groups, STEP_RUNS, FEED.run, CODE
            )
        else:
            scale, zero = load_step_grid(
                scales, zeros, weight_row, step, columns, groups, STEP_RUNS, FEED.run, CODE
            )
        scale, zero = _stack_slices(scale, SLICES), _stack_slices(zero, SLICES)
        if CODE.row_scale_bytes > 0:
            unit_scales = cut(for_each_word(scale, low.shape[1]), UNITS)
            unit_zeros = cut(for_each_word(zero, low.shape[1]), UNITS)
        run_scales, run_zeros = cut(scale, UNITS * RUNS), cut(zero, UNITS * RUNS)
        column = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        in_row = None if WHOLE_STEPS else column < columns
        inside = (row < rows)[:, None] if WHOLE_STEPS else (row < rows)[:, None] & in_row
        loaded = widen(tl.load(x + row[:, None] * columns + column, mask=inside, other=0.0))
        if column_scale is not None:
            loaded *= load_halves(column_scale, column, in_row)
        unit_inputs = cut(_stack_slices(loaded, SLICES), UNITS)
        for unit in tl.static_range(UNITS):
            low, high = lows[unit], highs[unit]
            if CODE.is_compact or FEED.scales_first:
                scale, zero = unit_scales[unit], unit_zeros[unit]
                values = values_on_grid(low, high, scale, zero, CODE, FEED, tl.bfloat16)
            else:
                values = half_values(low, high, CODE, tl.bfloat16)
            if FEED.scales_first:
                total = _unit_product(values, unit_inputs[unit], None, total, CODE, FEED, SLICES)
            else:
                for run in tl.static_range(unit * RUNS, (unit + 1) * RUNS):
                    inputs, zero = unit_inputs[unit], run_zeros[run]
                    if RUNS > 1:  # a run is too short for a product, so the other runs are masked
                        run_of = tl.arange(0, FEED.unit) // FEED.run
                        inputs = tl.where((run_of == run % RUNS)[None, :], inputs, 0.0)
                    sums = _unit_product(values, inputs, zero, nothing, CODE, FEED, SLICES)
                    total += sums * _by_slice(run_scales[run], SLICES)
    result = _add_slices(total)
    if CODE.row_scale_bytes > 0:
        result *= load_row_scale(scales, weight_row, groups, CODE)[None, :]
    return result * CODE.gain


@triton.jit(do_not_specialize=["has_bias", "rows", "words", "groups", "steps"])
def few_rows(
    x: tl.tensor,
    qweight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    column_scale: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    CODE: tl.constexpr,
    FEED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> None:
    """The grid is (tiles of the weight's rows, tiles of the input's rows)."""
    tile, expert = tl.program_id(0), tl.full((), 0, tl.int64)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    result = few_rows_sums(
        x,
        qweight,
        scales,
        zeros,
        column_scale,
        expert,
        tile,
        row,
        rows,
        outputs,
        columns,
        words,
        groups,
        steps,
        CODE,
        FEED,
        ROWS,
        OUTPUTS,
        COLUMNS,
        SLICES,
        STAGES,
        WHOLE_STEPS,
    )
    store_products(result, out, bias, has_bias, expert, row, row < rows, tile, outputs, "")
