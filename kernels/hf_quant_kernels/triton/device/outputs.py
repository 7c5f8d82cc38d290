"""From float32 sums to results: the bias, the gate, and sums over split-K parts or experts."""

import triton
import triton.language as tl

from .numbers import activate, narrow, widen


@triton.jit
def weight_rows(
    i: tl.tensor, expert: tl.tensor, outputs: tl.tensor, GATE: tl.constexpr
) -> tl.tensor:
    """Where in the whole stack an expert's rows `i` are. With a GATE, even `i` are gate rows and
    odd ones up rows, so that one program has both.

    An `i` past the last row gives the last row again, so that loads need no mask.
    """
    if GATE == "":
        row = expert * outputs + tl.minimum(i, outputs - 1)
    else:
        row = (2 * expert + i % 2) * outputs + tl.minimum(i // 2, outputs - 1)
    return row


@triton.jit
def store_products(
    total: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    GATE: tl.constexpr,
) -> None:
    """Finish and store `total`: [input rows, the tile's weight rows]."""
    if GATE != "":
        gate, value = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        total = activate(gate, GATE) * value
    output = tile * total.shape[1] + tl.arange(0, total.shape[1])
    inside = output < outputs
    added = tl.load(bias + expert * outputs + output, mask=output < outputs * has_bias, other=0.0)
    result = narrow(total + widen(added)[None, :], out.dtype.element_ty)
    where = out + row[:, None] * outputs + output[None, :]
    tl.store(where, result, mask=exists[:, None] & inside[None, :])


@triton.jit(do_not_specialize=["experts", "count"])
def add_parts(
    parts: tl.tensor,
    out: tl.tensor,
    routing: tl.tensor,
    ids: tl.tensor,
    experts: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Sum float32 [rows, count, outputs] over its middle axis, in order, weighted by `routing`."""
    first = tl.program_id(0).to(tl.int64) * count
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for i in range(count):
        part = tl.load(parts + (first + i) * outputs + output, mask=output < outputs, other=0.0)
        if routing is not None:
            expert = tl.load(ids + first + i)
            weight = widen(tl.load(routing + first + i))
            part *= tl.where((expert >= 0) & (expert < experts), weight, 0.0)
        total += part
    where = out + tl.program_id(0).to(tl.int64) * outputs + output
    tl.store(where, narrow(total, out.dtype.element_ty), mask=output < outputs)
