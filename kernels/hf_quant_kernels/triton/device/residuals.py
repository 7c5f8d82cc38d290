"""What a fused layer does to a whole row: the residual sum with its norms, and picking experts."""

import triton
import triton.language as tl

from .numbers import narrow, widen


@triton.jit
def _norm(x: tl.tensor, weight: tl.tensor, column: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """NORM is a `layers.code.NormCode`. `x` is zero past the end of the row."""
    factor = tl.rsqrt(tl.sum(x * x, 0) / NORM.size + NORM.epsilon)
    weights = widen(tl.load(weight + column, mask=column < NORM.size, other=0.0))
    return tl.where(column < NORM.size, x * factor * (NORM.offset + weights), 0.0)


@triton.jit
def add_and_norm(
    hidden: tl.tensor,
    parts: tl.tensor,  # [rows, PARTS, WIDTH]
    routing: tl.tensor,  # [rows, PARTS]
    shared: tl.tensor,
    shared_logit: tl.tensor,  # [rows]
    after: tl.tensor,
    before: tl.tensor,
    hidden_out: tl.tensor,
    normed_out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    SCALE: tl.constexpr,
    AFTER: tl.constexpr,
    BEFORE: tl.constexpr,
) -> None:
    """End one branch and begin the next. A program holds one row, and any input but `hidden` may
    be None. The branch is the weighted sum of its parts, in order, plus a shared expert's."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    index, inside = row * WIDTH + column, column < WIDTH
    total = widen(tl.load(hidden + index, mask=inside, other=0.0))
    if parts is not None:
        branch = tl.zeros((BLOCK,), tl.float32)
        for i in range(PARTS):
            part = tl.load(parts + (row * PARTS + i) * WIDTH + column, mask=inside, other=0.0)
            if routing is not None:
                part *= tl.load(routing + row * PARTS + i)
            branch += part
        if shared is not None:
            extra = tl.load(shared + index, mask=inside, other=0.0)
            if shared_logit is not None:
                extra /= 1 + tl.exp(-tl.load(shared_logit + row))
            branch += extra
        if after is not None:
            branch = _norm(branch, after, column, AFTER)
        total += SCALE * branch
    tl.store(hidden_out + index, total, mask=inside)
    if before is not None:
        total = _norm(total, before, column, BEFORE)
    tl.store(normed_out + index, narrow(total, normed_out.dtype.element_ty), mask=inside)


@triton.jit
def pick_experts(
    logits: tl.tensor,
    ids: tl.tensor,
    routing: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    NORMALIZES: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """A program takes one token's softmax, and its TOP_K best experts. The lower number wins a tie.

    If a logit is NaN, so are the weights. An id may then be BLOCK, which experts take for none.
    """
    row, expert, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    is_open = expert < EXPERTS
    scores = tl.load(logits + row * EXPERTS + expert, mask=is_open, other=float("-inf"))
    largest = tl.max(scores, 0)
    total = tl.sum(tl.exp(scores - largest), 0)
    picked, weights = tl.zeros((SLOTS,), tl.int32), tl.zeros((SLOTS,), tl.float32)
    for i in range(TOP_K):
        best = tl.max(tl.where(is_open, scores, float("-inf")), 0)
        winner = tl.min(tl.where(is_open & (scores == best), expert, BLOCK), 0)
        is_open &= expert != winner
        picked = tl.where(slot == i, winner, picked)
        weights = tl.where(slot == i, tl.exp(best - largest) / total, weights)
    if NORMALIZES:
        weights /= tl.sum(weights, 0) + 1e-20
    tl.store(ids + row * TOP_K + slot, picked.to(tl.int64), mask=slot < TOP_K)
    tl.store(routing + row * TOP_K + slot, weights * SCALE, mask=slot < TOP_K)
