"""Codes as one little-endian run of bits in each row, which is how other tools pack them.

Our own stored form is in `packing.py`. The two agree at 2, 4 and 8 bits.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .weight import as_bytes


def split_stream(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row of `packed`, of any dtype, as uint8."""
    codes_per_unit, bytes_per_unit = _unit(bits)
    data = as_bytes(packed)
    if padding := -data.shape[-1] % bytes_per_unit:
        data = pad(data, (0, padding))
    units, codes = data.unflatten(-1, (-1, bytes_per_unit)), []
    for index in range(codes_per_unit):
        byte, shift = divmod(index * bits, 8)
        code = units[..., byte] >> shift
        if shift + bits > 8:
            code |= units[..., byte + 1] << (8 - shift)
        codes.append(code & ((1 << bits) - 1))
    return torch.stack(codes, -1).flatten(-2)[..., :count]


def join_stream(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `split_stream`, in as few int32 words as hold each row."""
    codes_per_unit, bytes_per_unit = _unit(bits)
    units = pad(codes, (0, -codes.shape[-1] % 32)).unflatten(-1, (-1, codes_per_unit))
    data = codes.new_zeros(*units.shape[:-1], bytes_per_unit)
    for index in range(codes_per_unit):
        byte, shift = divmod(index * bits, 8)
        data[..., byte] |= units[..., index] << shift
        if shift + bits > 8:
            data[..., byte + 1] |= units[..., index] >> (8 - shift)
    return data.flatten(-2).view(torch.int32)[..., : words_for(codes.shape[-1], bits)]


def words_for(count: int, bits: int) -> int:
    """The number of int32 words that hold `count` codes."""
    return -(-count * bits // 32)


def _unit(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common
