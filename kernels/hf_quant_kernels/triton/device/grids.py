"""Loading a weight's scales and zeros. CODE is a `code.Code`.

A `row` is an int64 that counts through the whole stack of experts.
"""

import triton
import triton.language as tl

from .numbers import as_float, decode_e4m3, decode_e8m0, magnitude_bits, widen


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
def _scale_of_byte(byte: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    return byte.to(tl.float32) if CODE.is_compact else decode_e4m3(byte)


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
    """The float32 scales and zeros of these groups. They still lack any scale of their row,
    which a product applies once, to its result."""
    index = row * groups + group
    if CODE.row_scale_bytes > 0:
        where = scales + row * (groups + CODE.row_scale_bytes) + group
        scale = _scale_of_byte(load_or_zero(where, mask), CODE)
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
) -> tl.tuple:
    """The bytes of one step's scales and any zeros, for a format with a row scale: [rows, RUNS].

    Triton's pipeline starts a load early only if it is aligned to four bytes, which these rows are
    not. So a kernel calls this one step ahead, and gives the result to `grid_of_bytes` later.
    """
    group, groups, exists = _step_groups(step, columns, groups, RUNS, RUN, CODE)
    scales += row[:, None] * (groups + CODE.row_scale_bytes)
    loaded: tl.tuple = (load_or_zero(scales + group, exists),)
    if CODE.has_zeros:
        loaded += (load_or_zero(zeros + row[:, None] * groups + group, exists),)
    return loaded


@triton.jit
def grid_of_bytes(loaded: tl.tuple, CODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The float32 scales and zeros that `load_grid` gives for these bytes."""
    scale = _scale_of_byte(loaded[0], CODE)
    if CODE.has_zeros:
        zero = loaded[1].to(tl.float32) * CODE.zero_step
    else:
        zero = tl.full(scale.shape, 0.0, tl.float32)
    return scale, zero


@triton.jit
def load_row_scale(
    scales: tl.tensor, row: tl.tensor, groups: tl.tensor, CODE: tl.constexpr
) -> tl.tensor:
    """The number that multiplies a row's scales. Its bytes are the highest of a float32, and may
    lie at an odd address."""
    SIZE: tl.constexpr = CODE.row_scale_bytes
    where = scales + row * (groups + SIZE) + groups
    bits = tl.load(where).to(tl.int32) << (32 - 8 * SIZE)
    for i in tl.static_range(1, SIZE):
        bits |= tl.load(where + i).to(tl.int32) << (32 - 8 * (SIZE - i))
    return as_float(bits)


@triton.jit
def float16_factor(row_scale: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """The power of two to divide a row by, so that float16 holds its weights with full precision.

    It is 1 where the largest weight that the row scale allows is from 2**-10 to 2**8. Other rows
    move only to the nearer of these bounds, which leaves their products the most room.
    """
    largest = (magnitude_bits(row_scale) >> 23) - 127 + 8 + CODE.low + CODE.high
    excess = largest - tl.minimum(tl.maximum(largest, -10), 8)
    return as_float((tl.minimum(excess, 126) + 127) << 23)
