"""Calibration's inner loop. `reference/rounding.py` defines it.

Rows do not depend on each other, so each thread takes one, and keeps its errors in registers.
"""

import triton
import triton.language as tl

from .fit import nearest


@triton.jit(
    do_not_specialize=[
        *("wanted_experts", "wanted_columns", "errors_experts", "errors_columns", "rows", "count"),
        *("carries", "has_grid", "lowest", "highest", "mantissa_bits", "exponent_bias"),
    ]
)
def round_columns(
    wanted: tl.tensor,
    errors: tl.tensor,
    coupling: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    values: tl.tensor,
    wanted_experts: tl.tensor,
    wanted_columns: tl.tensor,
    wanted_rows: tl.tensor,
    errors_experts: tl.tensor,
    errors_columns: tl.tensor,
    errors_rows: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    carries: tl.tensor,
    has_grid: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    mantissa_bits: tl.tensor,
    exponent_bias: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (tiles of rows, experts). `wanted` and `errors` come with their strides, and the
    other tensors are contiguous. `carries` says that those two are one tensor. An integer element
    has an `exponent_bias` of 0, so that one compiled kernel serves every format."""
    expert = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    inside, i = row < rows, tl.arange(0, COLUMNS)[:, None]
    wanted += expert * wanted_experts + row * wanted_rows
    errors += expert * errors_experts + row * errors_rows
    element = (lowest * 0.5, highest * 0.5, mantissa_bits, exponent_bias)  # the ends come doubled
    on_grid, is_apart = row < rows * has_grid, row < rows * (1 - carries)
    earlier = tl.full((COLUMNS, ROWS), 0.0, tl.float32)
    for j in range(count):
        column = expert * count + j
        index = column * rows + row
        shares = tl.load(coupling + column * count + i, mask=i < j, other=0.0)
        exact = tl.load(wanted, mask=inside, other=0.0)
        exact += tl.sum(shares * earlier, 0, keep_dims=True)
        scale = tl.load(scales + index, mask=on_grid, other=1.0)
        zero = tl.load(zeros + index, mask=on_grid, other=0.0)
        steps = zero + tl.where(scale > 0, exact / scale, 0.0)
        value = tl.where(
            exponent_bias > 0, nearest(steps, element, True), nearest(steps, element, False)
        )
        error = tl.where(is_apart, tl.load(errors, mask=is_apart, other=0.0), exact)
        error += (zero - value) * scale
        tl.store(wanted, exact, mask=is_apart)
        tl.store(errors, error, mask=inside)
        tl.store(values + index, value, mask=inside)
        earlier = tl.where(i == j, error, earlier)
        wanted += wanted_columns
        errors += errors_columns
