"""Reading a float stack [experts, rows, columns] that may have any strides and any float dtype.

Kernels pass it on as `(address, expert stride, row stride, column stride, rows, columns)`.
"""

import triton
import triton.language as tl

from .numbers import widen

# No kernel gains enough from knowing these to be compiled again for each shape.
SIZES = ["expert_stride", "row_stride", "column_stride", "rows", "columns", "total", "steps"]


@triton.jit
def own_items(total: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's share [COUNT, 1] of `total` rows or groups, and which of them exist. The
    others repeat the last one, so that loads need no mask."""
    index = (tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT))[:, None]
    return tl.minimum(index, total - 1), index < total


@triton.jit
def address_of(stack: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`row` is an int64 that counts through the whole stack."""
    weight, expert_stride, row_stride, column_stride, rows, _ = stack
    start = weight + row // rows * expert_stride + row % rows * row_stride
    return start + column.to(tl.int64) * column_stride


@triton.jit
def load_floats(stack: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return widen(tl.load(address_of(stack, row, column), mask=inside, other=0.0))


@triton.jit
def or_one(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, 1.0)
