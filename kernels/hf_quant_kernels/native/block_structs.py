"""The C structs for the values of blocks.py. They hold addresses, and keep no tensor alive."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..blocks import (
    ClampedGate,
    DecoderLayer,
    Heads,
    Mlp,
    Moe,
    Norm,
    Positions,
    Projection,
    Scoring,
)
from ..formats import PackedWeight
from ..formats.cache_codes import CodedSpan
from ..gates import GATES
from . import interface as c
from .calls import TYPES, describe_unpacked, threads, weight_fields

# The library reads a boolean mask as bytes.
_TYPES = {**TYPES, torch.bool: TYPES[torch.int8]}


def values(tensor: Tensor | None) -> c.CValues:
    return c.CValues() if tensor is None else c.CValues(tensor.data_ptr(), TYPES[tensor.dtype])


def strided(tensor: Tensor | None) -> c.CStrided:
    """For [batch, heads, positions, size] or, with one head, [batch, positions, size].

    An axis of size 1 gets a stride of 0, which broadcasts it.
    """
    if tensor is None:
        return c.CStrided()
    *strides, _ = (
        step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if len(strides) == 2:
        strides.insert(1, 0)
    return c.CStrided(tensor.data_ptr(), _TYPES[tensor.dtype], *strides)


def rows(x: Tensor, out: Tensor, dtype: torch.dtype) -> c.CRows:
    """For x of [batch, tokens, width], or of any other shape as one batch."""
    width = x.shape[-1]
    batch = len(x) if x.dim() == 3 else 1
    tokens = x.numel() // (batch * width)
    return c.CRows(values(x), values(out), batch, tokens, width, TYPES[dtype], threads())


def matrix(projection: Projection | None) -> c.CMatrix:
    if projection is None:
        return c.CMatrix()
    weight, bias = projection
    if isinstance(weight, PackedWeight):
        return c.CMatrix(weight_fields(weight), values(bias))
    return c.CMatrix((describe_unpacked(weight), weight.data_ptr()), values(bias))


def matrices(projections: Sequence[Projection]) -> tuple[c.CMatrix, ...]:
    return tuple(map(matrix, projections))


def norm(given: Norm | None) -> c.CNorm:
    if given is None:
        return c.CNorm()
    return c.CNorm(values(given.weight), len(given.weight), given.epsilon, given.offset)


def mlp(given: Mlp | None) -> c.CMlp:
    if given is None:
        return c.CMlp()
    gate = (0, *given.gate) if isinstance(given.gate, ClampedGate) else (GATES[given.gate].number,)
    return c.CMlp(matrices(given.up), matrix(given.down), *gate)


def moe(given: Moe) -> c.CMoe:
    router = given.router
    settings = router.top_k, router.normalizes, router.uses_sigmoid, router.groups
    return c.CMoe(
        c.CRouter(
            matrix(router.projection),
            values(router.choice_bias),
            *settings,
            router.top_groups,
            router.scale,
        ),
        mlp(given.experts),
        mlp(given.shared),
        matrix(given.shared_gate),
    )


def heads(given: Heads) -> c.CHeads:
    sizes = given.query_heads, given.key_heads, given.size
    clip = math.inf if given.clip is None else given.clip
    return c.CHeads(*sizes, given.rotates, norm(given.query_norm), norm(given.key_norm), clip)


def scoring(given: Scoring) -> c.CScoring:
    return c.CScoring(given.scale, given.soft_cap or 0, values(given.sinks))


def layer(given: DecoderLayer) -> c.CLayer:
    norms = given.before_attention, given.after_attention, given.before_mlp, given.after_mlp
    feed_forward = given.mlp
    return c.CLayer(
        *map(norm, norms),
        matrices(given.qkv),
        matrix(given.output),
        heads(given.heads),
        scoring(given.scoring),
        mlp(feed_forward if isinstance(feed_forward, Mlp) else None),
        moe(feed_forward) if isinstance(feed_forward, Moe) else c.CMoe(),
        given.residual_scale,
    )


def positions(given: Positions) -> c.CPositions:
    cos, sin, mask, is_causal = given
    return c.CPositions(strided(cos), strided(sin), strided(mask), cos.shape[-1], is_causal)


def coded_fields(coded: CodedSpan | None) -> tuple[int, ...]:
    if coded is None:
        return (0,) * len(c.CCodedSpan._fields_)
    blocks, layout, first, end = coded
    return blocks.data_ptr(), *blocks.stride()[:3], layout.bits, first, end


def cache(keys: Tensor, cached_values: Tensor, coded: CodedSpan | None = None) -> c.CLayerCache:
    return c.CLayerCache(strided(keys), strided(cached_values), keys.shape[2], coded_fields(coded))
