"""Codes packed as other tools pack them: each row is one run of bits, the lowest bit first."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_quant_kernels.formats.weight import as_bytes


def split_stream(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as uint8."""
    data = as_bytes(packed)
    eights = pad(data, (0, -data.shape[-1] % bits)).unflatten(-1, (-1, bits))
    codes = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = eights[..., byte] >> shift
        if shift + bits > 8:
            code |= eights[..., byte + 1] << (8 - shift)
        codes.append(code & ((1 << bits) - 1))
    return torch.stack(codes, -1).flatten(-2)[..., :count]


def join_stream(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `split_stream`, in as few int32 words as hold each row."""
    eights = pad(codes, (0, -codes.shape[-1] % 32)).unflatten(-1, (-1, 8))
    data = torch.zeros(*eights.shape[:-1], bits, dtype=torch.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        data[..., byte] |= eights[..., index] << shift
        if shift + bits > 8:
            data[..., byte + 1] |= eights[..., index] >> (8 - shift)
    return data.flatten(-2).view(torch.int32)[..., : words_for(codes.shape[-1], bits)]


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)
