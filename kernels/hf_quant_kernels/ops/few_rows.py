"""Faster stand-ins for two of PyTorch's functions, for the few rows of a decoding step.

Each returns None for a call that it cannot serve, which the caller then gives to PyTorch.
"""

import functools

import torch
from torch import Tensor

from .. import choose
from ..blocks import FEW_ROWS, Scoring
from ..implementation import Kernel
from .block_checks import NotFusable, is_plain_float, is_readable_mask
from .blocks import find_fused
from .tracing import is_inference


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scoring: Scoring,
    backend: str,
) -> Tensor | None:
    """See `reference.attention.attention`."""
    sinks, device = scoring.sinks, query.device
    if not is_inference(query, keys, values, mask, sinks) or query.dim() != 4:
        return None
    batch, heads, tokens, size = query.shape
    kernel = _kernel("attention", query, tokens, backend)
    if kernel is None or keys.dim() != 4:
        return None
    _, key_heads, length, _ = keys.shape
    fits = (
        keys.shape == (batch, key_heads, length, size)
        and values.shape[:-1] == keys.shape[:-1]
        and all(_has_plain_rows(each, query) for each in (query, keys, values))
        and heads % key_heads == 0
        and (length >= tokens or not is_causal)
        and (mask is None or is_readable_mask(mask, (batch, heads, tokens, length), device))
        and (sinks is None or _are_sinks(sinks, heads, device))
    )
    return kernel(query, keys, values, mask, is_causal, scoring) if fits else None


def float_linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor | None:
    """`torch.nn.functional.linear`, at the speed at which memory gives the weight."""
    if not is_inference(x, weight, bias) or x.dim() == 0 or weight.dim() != 2:
        return None
    kernel = _kernel("float_linear", x, x.shape[:-1].numel(), backend)
    fits = (
        is_plain_float(x, x.device)
        and x.shape[-1] == weight.shape[1]
        and _has_plain_rows(weight, x)
        and weight.is_contiguous()
        and (bias is None or (bias.shape == weight.shape[:1] and _has_plain_rows(bias, x)))
    )
    if kernel is None or not fits:
        return None
    out = kernel(x.reshape(-1, x.shape[-1]).contiguous(), weight, bias)
    return out.resize_(*x.shape[:-1], len(weight))


def _has_plain_rows(tensor: Tensor, like: Tensor) -> bool:
    return (
        is_plain_float(tensor, like.device)
        and tensor.dtype is like.dtype
        and tensor.numel() > 0
        and tensor.stride(-1) == 1
    )


def _are_sinks(sinks: Tensor, heads: int, device: torch.device) -> bool:
    return is_plain_float(sinks, device) and sinks.shape == (heads,) and sinks.is_contiguous()


def _kernel(op: str, x: Tensor, rows: int, backend: str) -> Kernel | None:
    if not 1 <= rows <= FEW_ROWS:
        return None
    return _cached_kernel(op, x.device, x.dtype, rows, backend, choose.state["epoch"])


@functools.lru_cache(maxsize=256)
def _cached_kernel(
    op: str, device: torch.device, dtype: torch.dtype, rows: int, backend: str, _epoch: object
) -> Kernel | None:
    try:
        return find_fused(op, device, dtype, rows, backend).kernel
    except NotFusable:
        return None
