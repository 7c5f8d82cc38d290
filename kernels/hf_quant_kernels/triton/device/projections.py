"""A fused layer's products: up to three matrices of one format times one input, in one launch.

The loops over the columns are those of a Linear. A program only picks its matrix before them.
"""

import triton
import triton.language as tl

from .few_rows import few_rows_sums
from .numbers import activate, narrow, widen
from .one_row import one_row_sums
from .outputs import weight_rows


@triton.jit
def _pick(which: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(which == 0, first, tl.where(which == 1, second, third))


@triton.jit
def _float_sums(
    x: tl.tensor,
    weight: tl.tensor,
    half: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    steps: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`one_row_sums` for a weight that is not packed."""
    row = weight_rows(tile * OUTPUTS + tl.arange(0, OUTPUTS), half, outputs, "")[:, None]
    total = tl.zeros((OUTPUTS, COLUMNS), tl.float32)
    for step in range(steps):
        column = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        inputs = widen(tl.load(x + column, mask=column < columns, other=0.0))
        weights = tl.load(weight + row * columns + column, mask=column < columns, other=0.0)
        total += widen(weights) * inputs
    return tl.sum(total, 1)


@triton.jit(
    do_not_specialize=[
        *("outputs_0", "outputs_1", "outputs_2", "second_half", "first_output", "width", "rows"),
        *("words", "groups", "steps"),
    ]
)
def project(
    x: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    weight_0: tl.tensor,
    scales_0: tl.tensor,
    zeros_0: tl.tensor,
    column_scale_0: tl.tensor,
    bias_0: tl.tensor,
    weight_1: tl.tensor,
    scales_1: tl.tensor,
    zeros_1: tl.tensor,
    column_scale_1: tl.tensor,
    bias_1: tl.tensor,
    weight_2: tl.tensor,
    scales_2: tl.tensor,
    zeros_2: tl.tensor,
    column_scale_2: tl.tensor,
    bias_2: tl.tensor,
    outputs_0: tl.tensor,
    outputs_1: tl.tensor,
    outputs_2: tl.tensor,
    second_half: tl.tensor,
    first_output: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    KERNEL: tl.constexpr,
    GATE: tl.constexpr,
    RESIDUAL_SCALE: tl.constexpr,
    CODE: tl.constexpr,
    FEED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    MAY_ROUND: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> None:
    """Write the matrices' results side by side, from column `first_output` of out [rows, width].

    With a GATE, the result is that of matrix 0 through the gate, times that of matrix 1. If one
    matrix holds both halves, it is given twice, and `second_half` is 1. With a `residual`, which
    has the shape of `out`, the result is scaled and added to it.
    """
    # Programs that read the same weights are neighbours, so that the later ones find them cached.
    row_tiles = tl.cdiv(rows, ROWS)
    tile, first_row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * ROWS
    first_row = first_row.to(tl.int64)
    row = first_row + tl.arange(0, ROWS)
    tiles_0, tiles_1 = tl.cdiv(outputs_0, OUTPUTS), tl.cdiv(outputs_1, OUTPUTS)
    own = (tile >= tiles_0).to(tl.int32) + (tile >= tiles_0 + tiles_1).to(tl.int32)
    tile -= _pick(own, 0, tiles_0, tiles_0 + tiles_1)
    first_output += _pick(own, 0, outputs_0, outputs_0 + outputs_1)
    outputs = _pick(own, outputs_0, outputs_1, outputs_2)
    output = (tile * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]

    # These must be two values, or the compiler would not see that the loop changes `gates`.
    gates, result = tl.full((ROWS, OUTPUTS), 1.0, tl.float32), tl.zeros((ROWS, OUTPUTS), tl.float32)
    # What the compiler would hoist out of this loop would stay in registers, and spill.
    for turn in tl.range(1 if GATE == "" else 2, disable_licm=True):
        which, half = own + turn, (second_half * turn).to(tl.int64)
        weight = _pick(which, weight_0, weight_1, weight_2)
        if KERNEL == "float":
            sums = _float_sums(
                x + first_row * columns,
                weight,
                half,
                tile,
                outputs,
                columns,
                steps,
                OUTPUTS,
                COLUMNS,
            )[None, :]
        else:
            scales = _pick(which, scales_0, scales_1, scales_2)
            zeros = None if zeros_0 is None else _pick(which, zeros_0, zeros_1, zeros_2)
            column_scale = (
                None
                if column_scale_0 is None
                else _pick(which, column_scale_0, column_scale_1, column_scale_2)
            )
            if KERNEL == "one_row":
                sums = one_row_sums(
                    x + first_row * columns,
                    weight,
                    scales,
                    zeros,
                    column_scale,
                    half,
                    0,
                    tile,
                    outputs,
                    columns,
                    words,
                    groups,
                    steps,
                    CODE,
                    "",
                    OUTPUTS,
                    COLUMNS,
                    MAY_ROUND,
                )[None, :]
            else:
                sums = few_rows_sums(
                    x,
                    weight,
                    scales,
                    zeros,
                    column_scale,
                    half,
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
        if bias_0 is not None:
            bias = _pick(which, bias_0, bias_1, bias_2) + half * outputs
            sums += widen(tl.load(bias + output, mask=output < outputs, other=0.0))
        gates, result = result, sums
    if GATE != "":
        result *= activate(gates, GATE)

    index = row[:, None] * width + first_output + output
    inside = (row < rows)[:, None] & (output < outputs)
    if residual is not None:
        result = tl.load(residual + index, mask=inside, other=0.0) + RESIDUAL_SCALE * result
    tl.store(out + index, narrow(result, out.dtype.element_ty), mask=inside)


@triton.jit
def gate_halves(
    halves: tl.tensor, out: tl.tensor, outputs: tl.tensor, GATE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The gate, for float32 halves [rows, 2, outputs] whose matrices differ in format."""
    row, output = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = output < outputs
    gates = tl.load(halves + 2 * row * outputs + output, mask=inside, other=0.0)
    values = tl.load(halves + (2 * row + 1) * outputs + output, mask=inside, other=0.0)
    result = narrow(activate(gates, GATE) * values, out.dtype.element_ty)
    tl.store(out + row * outputs + output, result, mask=inside)
