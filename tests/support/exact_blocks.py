"""The fused operations in float64, a token or a head at a time, from their descriptions in
blocks.py. Nothing here calls the reference."""

import math

import torch

from hf_quant_kernels.blocks import ClampedGate, Moe
from hf_quant_kernels.formats import PackedWeight

GATES = {
    "relu": lambda g: g.clamp(min=0),
    "gelu": lambda g: g * (1 + torch.erf(g / math.sqrt(2))) / 2,
    "gelu_tanh": lambda g: g * (1 + (math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)).tanh()) / 2,
    "quick_gelu": lambda g: g / (1 + (-1.702 * g).exp()),
    "silu": lambda g: g / (1 + (-g).exp()),
}


def norm(x, given):
    if given is None:
        return x.double()
    weight, epsilon, offset = given
    runs = x.double().split(len(weight), -1)
    sizes = [(run.square().mean(-1, keepdim=True) + epsilon).sqrt() for run in runs]
    factor = weight.double() + offset
    return torch.cat([run / size * factor for run, size in zip(runs, sizes, strict=True)], -1)


def _product(x, weight):
    if not isinstance(weight, PackedWeight):
        return x @ weight.double().T
    if weight.layout.format.activations == "int8":
        column_scale = weight.float_column_scale()
        column_scale = 1 if column_scale is None else column_scale
        scaled = x.float() * column_scale
        step = scaled.abs().amax(-1, keepdim=True) / 127
        x = (scaled / step).round().nan_to_num().double() * step / column_scale
    return x @ weight.decode().double().T


def projections(x, matrices, expert=None):
    results = []
    for weight, bias in matrices:
        if expert is not None:
            weight = weight.expert(expert) if isinstance(weight, PackedWeight) else weight[expert]
            bias = None if bias is None else bias[expert]
        results.append(_product(x.double(), weight) + (0 if bias is None else bias.double()))
    return torch.cat(results, -1)


def gated_mlp(x, mlp, expert=None):
    both = projections(x, mlp.up, expert)
    if isinstance(mlp.gate, ClampedGate):
        slope, limit = mlp.gate
        g, u = both.unflatten(-1, (-1, 2)).unbind(-1)
        g = g.clamp(max=limit)
        hidden = g / (1 + (-slope * g).exp()) * (u.clamp(-limit, limit) + 1)
    else:
        g, u = both.unflatten(-1, (2, -1)).unbind(-2)
        hidden = GATES[mlp.gate](g) * u
    return projections(hidden, [mlp.down], expert)


def routing(x, router):
    """Each token's weight for every expert, which is 0 unless it is picked. Of equals, the first
    is picked."""
    logits = projections(x, [router.projection])
    scores = logits.sigmoid() if router.uses_sigmoid else logits.softmax(-1)
    ranks = scores + (0 if router.choice_bias is None else router.choice_bias.double())
    size = scores.shape[1] // router.groups
    groups = [range(first, first + size) for first in range(0, scores.shape[1], size)]
    is_picked = []
    for rank in ranks.tolist():
        merits = {group: sum(sorted(rank[i] for i in group)[-2:]) for group in groups}
        best = sorted(groups, key=merits.get, reverse=True)[: router.top_groups]
        allowed = sorted(expert for group in best for expert in group)
        picked = sorted(allowed, key=rank.__getitem__, reverse=True)[: router.top_k]
        is_picked.append([expert in picked for expert in range(len(rank))])
    weights = scores * torch.tensor(is_picked)
    return router.scale * weights / (weights.sum(-1, keepdim=True) if router.normalizes else 1)


def moe_block(x, moe):
    weights = routing(x, moe.router)
    out = sum(
        weights[:, expert, None] * gated_mlp(x, moe.experts, expert)
        for expert in range(weights.shape[1])
    )
    if moe.shared is None:
        return out
    gate = 1 if moe.shared_gate is None else projections(x, [moe.shared_gate]).sigmoid()
    return out + gate * gated_mlp(x, moe.shared)


def feed_forward(x, block):
    return (moe_block if isinstance(block, Moe) else gated_mlp)(x, block)


def split_heads(qkv, heads, cos, sin):
    """The queries, keys and values, each [batch, heads, tokens, size]."""
    queries, keys = heads.query_heads * heads.size, heads.key_heads * heads.size
    q, k, v = qkv.double().split([queries, keys, keys], -1)
    joined = torch.cat([norm(q, heads.query_norm), norm(k, heads.key_norm), v], -1)
    if heads.clip is not None:
        joined = joined.clamp(-heads.clip, heads.clip)
    every = torch.stack(joined.split(heads.size, -1), 1)
    size = cos.shape[-1] if heads.rotates else 0
    a, b = slice(0, size // 2), slice(size // 2, size)
    for head in every.unbind(1)[: heads.query_heads + heads.key_heads]:
        old = head.clone()
        head[..., a] = old[..., a] * cos[..., a] - old[..., b] * sin[..., a]
        head[..., b] = old[..., b] * cos[..., b] + old[..., a] * sin[..., b]
    return every.split([heads.query_heads, heads.key_heads, heads.key_heads], 1)


def attention(query, keys, values, mask, is_causal, scoring):
    """[batch, tokens, heads, value size]"""
    batch, heads, tokens, _ = query.shape
    length = keys.shape[2]
    added = torch.zeros(batch, heads, tokens, length, dtype=torch.float64)
    if mask is not None and mask.dtype is torch.bool:
        added += mask.double().log()
    elif mask is not None:
        added += mask.double().where(mask != torch.finfo(mask.dtype).min, -math.inf)
    for token in range(tokens if is_causal else 0):
        added[:, :, token, length - tokens + token + 1 :] = -math.inf
    results = []
    for head in range(heads):
        shared = head * keys.shape[1] // heads
        scores = scoring.scale * query[:, head].double() @ keys[:, shared].double().mT
        if scoring.soft_cap is not None:
            scores = scoring.soft_cap * (scores / scoring.soft_cap).tanh()
        scores = scores + added[:, head]
        total = scores.logsumexp(-1, keepdim=True)
        if scoring.sinks is not None:
            total = total.logaddexp(scoring.sinks[head].double())
        weights = (scores - total).exp().where(scores != -math.inf, 0)
        results.append(weights @ values[:, shared].double())
    return torch.stack(results, 2)


def decoder_layers(x, layers, positions, spans):
    """The result, and each span's keys and values as they should be afterwards."""
    x, caches = x.double(), []
    for layer, where, span in zip(layers, positions, spans, strict=True):
        qkv = projections(norm(x, layer.before_attention), layer.qkv)
        query, *new = split_heads(qkv, layer.heads, where.cos, where.sin)
        cache = [
            torch.cat([old[:, :, : -x.shape[1]], added.to(old.dtype)], 2)
            for old, added in zip((span.keys, span.values), new, strict=True)
        ]
        branch = attention(query, *cache, where.mask, where.is_causal, layer.scoring).flatten(2)
        branch = projections(branch, [layer.output])
        x = x + layer.residual_scale * norm(branch, layer.after_attention)
        branch = feed_forward(norm(x, layer.before_mlp).flatten(0, 1), layer.mlp).view(x.shape)
        x = x + layer.residual_scale * norm(branch, layer.after_mlp)
        caches.append(cache)
    return x, caches
