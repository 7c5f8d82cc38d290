"""Kernels that decode weights fully: dequantize, the embedding lookup and the input gradient."""

import triton
import triton.language as tl

from .decode import load_weights
from .grids import float16_factor, load_row_scale
from .numbers import INTERPRETED, narrow, saturate, widen
from .routing import find_rows, tile_position


@triton.jit(do_not_specialize=["rows", "outputs", "words", "groups"])
def expand(
    qweight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    column_scale: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    CODE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write [experts, rows, columns]: the rows that `ids` name, or all. Unknown ids give zeros.

    If `factors` is given, each row is divided by its `float16_factor`, which is written there.
    """
    tiles = (columns + (COLUMNS - 1)) // COLUMNS
    row_tiles = (rows + (ROWS - 1)) // ROWS
    tile = tl.program_id(0) % tiles
    expert = (tl.program_id(0) // tiles // row_tiles).to(tl.int64)
    row = (tl.program_id(0) // tiles % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    wanted = row if ids is None else tl.load(ids + row, mask=row < rows, other=0)
    known = (wanted >= 0) & (wanted < outputs)
    source = expert * outputs + tl.where(known, wanted, 0)
    words = words // CODE.alignment * CODE.alignment  # tells the compiler that wide loads are safe
    factor = None
    if factors is not None:
        factor = float16_factor(load_row_scale(scales, source, groups, CODE), CODE)
        if tile == 0:
            tl.store(factors + expert * rows + row, factor, mask=row < rows)
    weights = load_weights(
        qweight,
        scales,
        zeros,
        column_scale,
        expert,
        source,
        tile,
        columns,
        words,
        groups,
        factor,
        COLUMNS,
        CODE,
    )
    if ids is not None:
        weights = tl.where(known[:, None], weights, 0.0)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    where = out + (expert * rows + row)[:, None] * columns + column[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(where, saturate(weights, out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["experts", "rows", "row_tiles", "words", "groups", "steps"])
def input_gradient(
    grad: tl.tensor,
    qweight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    column_scale: tl.tensor,
    routes: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    row_tiles: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    CODE: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
    ROUTE: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """grad @ weight. Scales vary along the summed axis here, so they apply before the product."""
    MOVES_ROWS: tl.constexpr = CODE.is_compact and grad.dtype.element_ty == tl.float16
    row_tile, tile = tile_position(row_tiles, tl.num_programs(0) // row_tiles)
    expert, row, exists = find_rows(row_tile, routes, order, experts, rows, ROWS, ROUTE, GROUPS)
    words = words // CODE.alignment * CODE.alignment
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    if expert < experts:
        for step in range(steps):
            output = step * OUTPUTS + tl.arange(0, OUTPUTS)
            source = expert * outputs + tl.minimum(output, outputs - 1)
            factor = None
            if MOVES_ROWS:
                factor = float16_factor(load_row_scale(scales, source, groups, CODE), CODE)
            weights = load_weights(
                qweight,
                scales,
                zeros,
                column_scale,
                expert,
                source,
                tile,
                columns,
                words,
                groups,
                factor,
                COLUMNS,
                CODE,
            )
            inside = exists[:, None] & (output < outputs)[None, :]
            grads = tl.load(grad + row[:, None] * outputs + output[None, :], mask=inside, other=0.0)
            if MOVES_ROWS:
                grads = (widen(grads) * tl.expand_dims(factor, 0)).to(tl.float16)
            if not IN_FLOAT32:
                weights = saturate(weights, grads.dtype)
            if IN_FLOAT32 or INTERPRETED:  # the interpreter cannot multiply bfloat16
                total = tl.dot(widen(grads), widen(weights), total, input_precision="ieee")
            else:
                total = tl.dot(grads, weights, total)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    inside = exists[:, None] & (column < columns)[None, :]
    where = out + row[:, None] * columns + column[None, :]
    tl.store(where, narrow(total, out.dtype.element_ty), mask=inside)
