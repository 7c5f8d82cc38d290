"""Rounding to MX blocks, and decoding them from Quark's packing."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..formats.bitstream import split_stream
from ..formats.elements import Element, decode_float, round_float
from ..formats.microscaling import BLOCK_SIZE, block_scale, decode_e8m0

# Rounding makes a dozen passes over its input. On the CPU, this many blocks stay in the cache.
CPU_TILE_BLOCKS = 8192


def quant_dequant(x: Tensor, element: Element, mode: str) -> Tensor:
    """x [M, K] rounded to MX blocks along K, in its own dtype. The last block may be partial."""
    rows, columns = x.shape
    padding = -columns % BLOCK_SIZE
    blocks = (F.pad(x, (0, padding)) if padding else x).reshape(-1, BLOCK_SIZE)
    out = torch.empty_like(blocks)
    step = CPU_TILE_BLOCKS if x.is_cpu else len(blocks)
    for start in range(0, len(blocks), step):
        tile = slice(start, start + step)
        out[tile] = _saturate(_round_blocks(blocks[tile].float(), element, mode), x.dtype)
    return out.view(rows, -1)[:, :columns].contiguous()


def dequant(packed: Tensor, scale: Tensor, dtype: torch.dtype, element: Element) -> Tensor:
    """uint8 codes [M, K * bits / 8] and E8M0 bytes [M, K / 32] to [M, K]."""
    codes = split_stream(packed, element.bits, scale.shape[1] * BLOCK_SIZE)
    values = decode_float(codes, element).view(*scale.shape, BLOCK_SIZE)
    values *= decode_e8m0(scale).unsqueeze(-1)
    return _saturate(values, dtype).to(dtype).flatten(1)


def _round_blocks(blocks: Tensor, element: Element, mode: str) -> Tensor:
    byte = block_scale(blocks.abs().amax(-1, keepdim=True), element, mode)
    # 254 - byte encodes the scale's reciprocal. For 255, which is NaN, uint8 wraps it back to 255.
    return round_float(blocks * decode_e8m0(254 - byte), element).mul_(decode_e8m0(byte))


def _saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Clamp to `dtype`'s range. float16's 65504 would otherwise round up to 2**16, and overflow."""
    largest = min(torch.finfo(dtype).max, torch.finfo(values.dtype).max)
    return values.clamp_(-largest, largest)
