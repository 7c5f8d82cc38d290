"""Loading a weight's scales and zeros. CODE is a `code.Code`.

A `row` is an int64 that counts through the whole stack of experts.
"""

import triton
import triton.language as tl

from ...formats import compact
from .numbers import as_float, decode_e8m0, magnitude_bits, widen

ROW_SCALE_BYTES = tl.constexpr(compact.ROW_SCALE_BYTES)


@triton.jit
def load_or_zero(where: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(where) if mask is None else tl.load(where, mask=mask, other=0.0)


@triton.jit
def load_halves(stored: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """float16 numbers that are stored as bytes, as float32."""
    typed = stored.to(tl.pointer_type(tl.float16))
    return load_or_zero(typed + index, mask).to(tl.float32)


@triton.jit
def group_of(column: tl.tensor, columns: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Each column's group. Columns past the end, whose inputs are zero, take the last one."""
    return tl.minimum(column, columns - 1) // CODE.group_size if CODE.group_size else column * 0


@triton.jit
def load_grid(
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    mask: tl.tensor,
    CODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The float32 scales and zeros of these groups. Compact scales still lack their row's scale,
    which a product applies once, to its result."""
    index = row * groups + group
    if CODE.is_compact:
        scale = load_or_zero(scales + row * (groups + ROW_SCALE_BYTES) + group, mask).to(tl.float32)
    elif CODE.scale_dtype == "e8m0":
        scale = decode_e8m0(load_or_zero(scales + index, mask))
    else:
        if CODE.scale_dtype == "float16":
            typed = scales.to(tl.pointer_type(tl.float16))
        elif CODE.scale_dtype == "bfloat16":
            typed = scales.to(tl.pointer_type(tl.bfloat16))
        else:
            typed = scales.to(tl.pointer_type(tl.float32))
        scale = widen(load_or_zero(typed + index, mask))
    if CODE.is_compact:
        zero = load_or_zero(zeros + row * groups + group, mask).to(tl.float32) * CODE.zero_step
    elif CODE.has_zeros:
        zero = load_halves(zeros, index, mask)
    else:
        zero = tl.full(scale.shape, 0.0, tl.float32)
    return scale, zero


@triton.jit
def _step_groups(
    step: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    CODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The group of each run in a step [1, RUNS], the number of groups, and which groups exist."""
    run = (step * RUNS + tl.arange(0, RUNS))[None, :]
    if CODE.grid_alignment > 1 and CODE.group_size == RUN:
        groups = groups // CODE.grid_alignment * CODE.grid_alignment  # allows wide loads
        group, exists = run, run < groups
    else:
        group, exists = group_of(run * RUN, columns, CODE), tl.full((1, RUNS), True, tl.int1)
    return group, groups, exists


@triton.jit
def load_step_grid(
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    CODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`load_grid` for one step of a loop over the columns: [rows, RUNS]."""
    group, groups, exists = _step_groups(step, columns, groups, RUNS, RUN, CODE)
    return load_grid(scales, zeros, row[:, None], group, groups, exists, CODE)


@triton.jit
def load_step_bytes(
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    CODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The bytes of one step's compact scales and zeros: [rows, RUNS].

    Triton's pipeline starts a load early only if it is aligned to four bytes, which these rows are
    not. So a kernel calls this one step ahead, and gives the result to `grid_of_bytes` later.
    """
    group, groups, exists = _step_groups(step, columns, groups, RUNS, RUN, CODE)
    scales += row[:, None] * (groups + ROW_SCALE_BYTES)
    zeros += row[:, None] * groups
    return load_or_zero(scales + group, exists), load_or_zero(zeros + group, exists)


@triton.jit
def grid_of_bytes(loaded: tl.tuple, CODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The float32 scales and zeros that `load_grid` gives for these bytes."""
    return loaded[0].to(tl.float32), loaded[1].to(tl.float32) * CODE.zero_step


@triton.jit
def load_row_scale(scales: tl.tensor, row: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """The float32 number that multiplies a row's compact scales. It may lie at an odd address."""
    where = scales + row * (groups + ROW_SCALE_BYTES) + groups
    return as_float((tl.load(where).to(tl.int32) << 16) | (tl.load(where + 1).to(tl.int32) << 24))


@triton.jit
def float16_factor(row_scale: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """The power of two to divide a row by, so that float16 holds its weights with full precision.

    It is 1 where the largest weight that the row scale allows is from 2**-10 to 2**8. Other rows
    move only to the nearer of these bounds, which leaves their products the most room.
    """
    largest = (magnitude_bits(row_scale) >> 23) - 127 + 8 + CODE.low + CODE.high
    excess = largest - tl.minimum(tl.maximum(largest, -10), 8)
    return as_float((tl.minimum(excess, 126) + 127) << 23)
