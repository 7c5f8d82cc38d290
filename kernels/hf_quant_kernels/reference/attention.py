"""Attention over a cache, and the step before it that turns projections into heads."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..blocks import Heads, Scoring
from ..formats.cache_codes import CODE_BLOCK, CodedSpan
from .norms import pre_norm

TILE_BLOCKS = 4
# A long turn after a long context would otherwise need gigabytes for its scores.
SCORES_AT_ONCE = 1 << 24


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
    sharing = query.shape[1] // keys.shape[1]
    keys, values = (each.float().repeat_interleave(sharing, 1) for each in (keys, values))
    weights = _weights(query.float() @ keys.mT, mask, is_causal, scoring)
    return (weights @ values).transpose(1, 2).to(query.dtype).contiguous()


def coded_attention(
    query: Tensor,
    coded: CodedSpan,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scoring: Scoring,
) -> Tensor:
    """`attention` over the positions of `coded` and then those of `keys` and `values`.

    The mask covers both. Only one tile of the codes is ever decoded at a time.
    """
    batch, heads, tokens, _ = query.shape
    step = max(SCORES_AT_ONCE // (batch * heads * (coded.length + keys.shape[2])), 1)
    results = []
    for first in range(0, tokens, step):
        own = slice(first, first + step)
        own_mask = mask if mask is None or mask.shape[-2] == 1 else mask[..., own, :]
        arguments = query[:, :, own], coded, keys, values, own_mask, is_causal, scoring
        results.append(_attend_to_tiles(*arguments, later=max(tokens - own.stop, 0)))
    return torch.cat(results, 1).contiguous()


def _attend_to_tiles(
    query: Tensor,
    coded: CodedSpan,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scoring: Scoring,
    later: int,
) -> Tensor:
    batch, heads, tokens, _ = query.shape
    grouped = query.float().reshape(batch, keys.shape[1], -1, query.shape[3])
    with torch.autocast(query.device.type, enabled=False):
        products = [grouped @ tile.mT for tile in _tiles(coded, coded.layout.decode_keys, keys)]
        joined = torch.cat(products, -1).view(batch, heads, tokens, -1)
        weights = _weights(joined, mask, is_causal, scoring, later).reshape(*grouped.shape[:3], -1)
        parts = weights.split([each.shape[-1] for each in products], -1)
        tiles = _tiles(coded, coded.layout.decode_values, values)
        out = functools.reduce(torch.add, map(torch.matmul, parts, tiles))
    return out.view(batch, heads, tokens, -1).transpose(1, 2).to(query.dtype)


def _tiles(coded: CodedSpan, decode: Callable[[Tensor], Tensor], rest: Tensor) -> Iterator[Tensor]:
    """Float32 keys or values, in order."""
    end = coded.end // CODE_BLOCK if coded.length else 0
    for first in range(coded.first // CODE_BLOCK, end, TILE_BLOCKS):
        tile = decode(coded.blocks[:, :, first : min(first + TILE_BLOCKS, end)])
        yield tile[:, :, max(coded.first - first * CODE_BLOCK, 0) :]
    yield rest.float()


def _weights(
    products: Tensor, mask: Tensor | None, is_causal: bool, scoring: Scoring, later: int = 0
) -> Tensor:
    """The softmax's result, from the products [batch, heads, tokens, keys] of queries and keys.

    The last `later` keys are those of tokens that follow these.
    """
    tokens, length = products.shape[2:]
    scores = products * scoring.scale
    if scoring.soft_cap is not None:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    visible = torch.ones(tokens, length, dtype=torch.bool, device=scores.device)
    if is_causal:
        visible = visible.tril(length - later - tokens)
    if mask is not None and mask.is_floating_point():
        scores, mask = scores + mask, ~(mask <= torch.finfo(mask.dtype).min)
    if mask is not None:
        visible = visible & mask
    scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    return scores.softmax(-1)[..., :length].masked_fill(~visible, 0)
