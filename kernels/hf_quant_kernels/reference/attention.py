"""Attention over a cache, and the step before it that turns projections into heads."""

import torch
from torch import Tensor

from ..blocks import Heads, Scoring
from .norms import pre_norm


def rotary_append(
    qkv: Tensor, heads: Heads, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Split float32 qkv [batch, tokens, width] into heads, and return the queries.

    The new keys and values are written to the last positions of `keys` and `values`. Those and the
    result are [batch, heads, positions, size].
    """
    widths = [count * heads.size for count in (heads.query_heads, heads.key_heads, heads.key_heads)]
    norms = heads.query_norm, heads.key_norm, None
    split = []
    for part, norm in zip(qkv.split(widths, -1), norms, strict=True):
        part = pre_norm(part, norm) if norm else part
        part = part if heads.clip is None else part.clamp(-heads.clip, heads.clip)
        split.append(part.unflatten(-1, (-1, heads.size)).transpose(1, 2))
    query, key, value = split
    if heads.rotates:
        query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
    keys[:, :, -qkv.shape[1] :] = key
    values[:, :, -qkv.shape[1] :] = value
    return query


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, kept = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = turned.chunk(2, -1)
    turned = turned * cos.unsqueeze(1) + torch.cat([-second, first], -1) * sin.unsqueeze(1)
    return torch.cat([turned, kept], -1)


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scoring: Scoring,
) -> Tensor:
    """[batch, heads, positions, size] in, and [batch, tokens, heads, value size] out.

    Consecutive query heads share a key head. `blocks.Positions` describes the mask. In a float
    mask, the dtype's lowest number hides a key. A query that sees no key gives zeros.
    """
    _, heads, tokens, _ = query.shape
    length, sharing = keys.shape[2], heads // keys.shape[1]
    keys, values = (each.float().repeat_interleave(sharing, 1) for each in (keys, values))
    scores = query.float() @ keys.mT * scoring.scale
    if scoring.soft_cap is not None:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    visible = torch.ones(tokens, length, dtype=torch.bool, device=query.device)
    if is_causal:
        visible = visible.tril(length - tokens)
    if mask is not None and mask.is_floating_point():
        scores, mask = scores + mask, ~(mask <= torch.finfo(mask.dtype).min)
    if mask is not None:
        visible = visible & mask
    scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., :length].masked_fill(~visible, 0)
    return (weights @ values).transpose(1, 2).to(query.dtype).contiguous()
