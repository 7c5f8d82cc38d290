"""Exact integer products on any device."""

import torch
from torch import Tensor

# Few devices multiply integer matrices. Sums of this many byte products stay under 2**24, so
# float32 holds each of them exactly.
EXACT_TERMS = 512


def integer_product(x: Tensor, weight: Tensor) -> Tensor:
    """int64 `x @ weight` for [M, K] and [K, N], both holding integers that fit a byte."""
    total = torch.zeros(x.shape[0], weight.shape[1], dtype=torch.int64, device=x.device)
    for start in range(0, x.shape[1], EXACT_TERMS):
        terms = slice(start, start + EXACT_TERMS)
        with torch.autocast(x.device.type, enabled=False):  # it would round the sums to 16 bits
            total += (x[:, terms].float() @ weight[terms].float()).long()
    return total
