"""The definitions of the fused blocks, up to whole decoder layers.

Inside a block every value is float32. Each function that multiplies takes `dtype`, the model's
own, because a kernel for a bfloat16 model may round activations in ways that one for a float32
model may not.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..blocks import (
    CacheSpan,
    ClampedGate,
    DecoderLayer,
    Heads,
    Mlp,
    Moe,
    Positions,
    Projection,
    Router,
    StaticSpan,
)
from ..formats import PackedWeight
from ..gates import GATES
from ..implementation import Kernel
from ..tiling import rows_by_expert
from . import attention, matmul, norms


def float_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` for a weight that is not packed, summed in float32."""
    wide_bias = None if bias is None else bias.float()
    return torch.nn.functional.linear(x.float(), weight.float(), wide_bias).to(x.dtype)


def projections(x: Tensor, matrices: Sequence[Projection], dtype: torch.dtype) -> Tensor:
    """Several projections of x [rows, columns], joined along the last axis."""
    results = [
        matmul.linear(x, weight, bias)
        if isinstance(weight, PackedWeight)
        else float_linear(x, weight, bias)
        for weight, bias in matrices
    ]
    return torch.cat(results, -1)


def gated_mlp(x: Tensor, mlp: Mlp, dtype: torch.dtype) -> Tensor:
    hidden = projections(x.float(), mlp.up, dtype)
    if isinstance(mlp.gate, ClampedGate):
        slope, limit = mlp.gate
        gates, values = hidden[:, ::2].clamp(max=limit), hidden[:, 1::2].clamp(-limit, limit)
        hidden = gates * torch.sigmoid(slope * gates) * (values + 1)
    else:
        gates, values = hidden.chunk(2, -1)
        hidden = GATES[mlp.gate].function(gates) * values
    return projections(hidden, [mlp.down], dtype).to(x.dtype)


def moe_block(x: Tensor, moe: Moe, dtype: torch.dtype) -> Tensor:
    wide = x.float()
    weights, ids = _route(wide, moe.router, dtype)
    out = torch.zeros_like(wide)
    for expert, assignments in rows_by_expert(ids.flatten(), moe.experts.down.shape[0]):
        tokens = assignments // moe.router.top_k
        rows = gated_mlp(wide[tokens], _one_expert(moe.experts, expert), dtype)
        out[tokens] += rows * weights.flatten()[assignments, None]
    if moe.shared:
        shared = gated_mlp(wide, moe.shared, dtype)
        if moe.shared_gate:
            shared = shared * projections(wide, [moe.shared_gate], dtype).sigmoid()
        out += shared
    return out.to(x.dtype)


def _route(x: Tensor, router: Router, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    logits = projections(x, [router.projection], dtype)
    scores = logits.sigmoid() if router.uses_sigmoid else logits.softmax(-1)
    ranks = scores if router.choice_bias is None else scores + router.choice_bias
    if router.top_groups < router.groups:
        grouped = ranks.unflatten(-1, (router.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(router.top_groups).indices
        is_open = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, True)
        ranks = grouped.masked_fill(~is_open.unsqueeze(-1), -torch.inf).flatten(1)
    ids = ranks.topk(router.top_k).indices
    weights = scores.gather(1, ids)
    if router.normalizes:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * router.scale, ids


def _one_expert(experts: Mlp, expert: int) -> Mlp:
    def pick(stack: Projection) -> Projection:
        weight, bias = stack
        matrix = weight.expert(expert) if isinstance(weight, PackedWeight) else weight[expert]
        return Projection(matrix, None if bias is None else bias[expert])

    return Mlp(tuple(map(pick, experts.up)), pick(experts.down), experts.gate)


# The operations that `decoder_layers` is made of.
STEPS: dict[str, Kernel] = {
    "pre_norm": norms.pre_norm,
    "post_norm": norms.post_norm,
    "projections": projections,
    "rotary_append": attention.rotary_append,
    "attention": attention.attention,
    "gated_mlp": gated_mlp,
    "moe_block": moe_block,
}
# With a quantized cache, this one takes the place of "attention".
_ALL_STEPS: dict[str, Kernel] = {**STEPS, "coded_attention": attention.coded_attention}


def _append_at_position(
    qkv: Tensor, heads: Heads, cos: Tensor, sin: Tensor, span: StaticSpan
) -> Tensor:
    slots = span.position + torch.arange(qkv.shape[1], device=qkv.device)
    keys, values = span.keys[:, :, slots], span.values[:, :, slots]
    query = attention.rotary_append(qkv, heads, cos, sin, keys, values)
    span.keys[:, :, slots], span.values[:, :, slots] = keys, values
    return query


def decoder_layers(
    x: Tensor,
    layers: Sequence[DecoderLayer],
    positions: Sequence[Positions],
    spans: Iterable[CacheSpan | StaticSpan],
    step: Callable[[str], Kernel] = _ALL_STEPS.__getitem__,
) -> Tensor:
    """Run x [batch, tokens, width] through the layers, which add keys and values to `spans`.

    If `spans` is an iterator, each is taken only when the layer before has run, and it is run to
    its end. `step` gives the kernel for each of `STEPS`, so that other backends can run those.
    """
    hidden, dtype = x.flatten(0, 1).float(), x.dtype
    for layer, (cos, sin, mask, is_causal), span in zip(layers, positions, spans, strict=True):
        before, after = layer.before_attention, layer.after_attention
        branch = step("pre_norm")(hidden, before) if before else hidden
        qkv = step("projections")(branch, layer.qkv, dtype).unflatten(0, x.shape[:2])
        if isinstance(span, StaticSpan):
            query = _append_at_position(qkv, layer.heads, cos, sin, span)
        else:
            query = step("rotary_append")(qkv, layer.heads, cos, sin, span.keys, span.values)
        seen = span.keys, span.values, mask, is_causal, layer.scoring
        if isinstance(span, StaticSpan) or span.coded is None:
            branch = step("attention")(query, *seen)
        else:
            branch = step("coded_attention")(query, span.coded, *seen)
        branch = step("projections")(branch.reshape(len(hidden), -1), [layer.output], dtype)
        hidden = step("post_norm")(hidden, branch, after, layer.residual_scale)

        branch = step("pre_norm")(hidden, layer.before_mlp) if layer.before_mlp else hidden
        kind = "moe_block" if isinstance(layer.mlp, Moe) else "gated_mlp"
        branch = step(kind)(branch, layer.mlp, dtype)
        hidden = step("post_norm")(hidden, branch, layer.after_mlp, layer.residual_scale)
    return hidden.to(dtype).view(x.shape)
