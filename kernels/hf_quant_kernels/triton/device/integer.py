"""The int8 grouped matmul. W8A8 layers and experts run on it too."""

import triton
import triton.language as tl

from .numbers import activate, integer_dot, narrow, widen
from .routing import find_rows, tile_position


@triton.jit(do_not_specialize=["has_offset", "experts", "repeat", "rows", "row_tiles", "steps"])
def grouped_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    row_scale: tl.tensor,
    bias: tl.tensor,
    routes: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    offset: tl.tensor,
    has_offset: tl.tensor,
    experts: tl.tensor,
    repeat: tl.tensor,
    rows: tl.tensor,
    row_tiles: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    output_stride: tl.tensor,
    steps: tl.tensor,
    GATE: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
    ROUTE: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """activate((x @ weight + bias) * scale * row_scale + offset); zero for rows of no expert."""
    row_tile, tile = tile_position(row_tiles, tl.num_programs(0) // row_tiles)
    expert, row, exists = find_rows(row_tile, routes, order, experts, rows, ROWS, ROUTE, GROUPS)
    output = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    inside = output < outputs
    where = out + row[:, None] * outputs + output[None, :]
    stored = exists[:, None] & inside[None, :]
    if expert >= experts:
        tl.store(
            where, narrow(tl.full((ROWS, OUTPUTS), 0.0, tl.float32), out.dtype.element_ty), stored
        )
        return
    source = tl.where(exists, row // repeat, 0)
    k = tl.arange(0, COLUMNS)
    inputs = x + source[:, None] * columns + k[None, :]
    weights = weight + expert * expert_stride + output.to(tl.int64)[None, :] * output_stride
    weights += k.to(tl.int64)[:, None] * column_stride
    sums = tl.full((ROWS, OUTPUTS), 0, tl.int32)
    for step in range(steps):
        left = k < columns - step * COLUMNS
        a = tl.load(inputs, mask=left[None, :], other=0)
        b = tl.load(weights, mask=left[:, None] & inside[None, :], other=0)
        sums = integer_dot(a, b, sums, IN_FLOAT32)
        inputs += COLUMNS
        weights += tl.cast(column_stride, tl.int64) * COLUMNS
    index = expert * outputs + output
    if bias is not None:
        sums += tl.load(bias + index, mask=inside, other=0)[None, :]
    y = sums.to(tl.float32) * widen(tl.load(scale + index, mask=inside, other=0.0))[None, :]
    if row_scale is not None:
        y *= tl.load(row_scale + source)[:, None]
    added = widen(tl.load(offset + index, mask=output < outputs * has_offset, other=0.0))
    y = tl.where(has_offset != 0, y + added[None, :], y)
    tl.store(where, narrow(activate(y, GATE), out.dtype.element_ty), stored)
