"""Attention over a quantized cache, for any number of queries and on any device."""

import torch
from torch import Tensor

from ..blocks import CacheSpan, Scoring
from ..choose import find_helper
from .block_checks import is_plain_float, is_readable_mask, require


def coded_attention(
    query: Tensor,
    span: CacheSpan,
    mask: Tensor | None,
    is_causal: bool,
    scoring: Scoring,
    backend: str,
) -> Tensor:
    """See `reference.attention.coded_attention`. Raises NotFusable for what no kernel can read."""
    kind, sinks = span.buffer.kind, scoring.sinks
    require(is_plain_float(query, kind.device) and query.dim() == 4, "its queries are not plain")
    batch, heads, tokens, size = query.shape
    fits = (batch, size) == (kind.batch, kind.key_size) and heads % kind.heads == 0
    require(fits and 0 < tokens <= span.length, "its queries do not fit its keys")
    if mask is not None:
        mask = mask if mask.stride(-1) == 1 else mask.contiguous()
        is_readable = is_readable_mask(mask, (batch, heads, tokens, span.length), kind.device)
        require(is_readable, "its attention mask is of an unknown kind")
    if sinks is not None:
        fits = is_plain_float(sinks, kind.device) and sinks.shape == (heads,)
        require(fits and sinks.is_contiguous(), "its sinks are of an unknown kind")
    query = query.to(kind.dtype)  # under autocast, it may differ from the keys
    query = query if query.stride(3) == 1 else query.contiguous()
    kernel = find_helper("coded_attention", kind.device, kind.dtype, tokens, backend)
    with torch.no_grad():
        return kernel(query, span.coded, span.keys, span.values, mask, is_causal, scoring)
