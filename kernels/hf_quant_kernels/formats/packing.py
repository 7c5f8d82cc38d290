"""Packing codes into int32 words and back, along the last axis, with no wasted bits.

2, 4 and 8 bits fill each word from its lowest bit. 3, 5 and 6 bits are cut into a low and a high
plane (2+1, 4+1, 4+2). A block of 64 codes is its low plane's words, then its high plane's. One
high word holds the high bits for `low // high` consecutive low words, in fields as wide as theirs:
field j holds the high bits of code j of each of those words, with the first word's in the lowest
place. So one shift lines a high word up with a low word, and a kernel can merge the planes a whole
word at a time.
"""

import torch
from torch import Tensor


def planes(bits: int) -> tuple[int, int]:
    """The widths of the low and the high plane; the latter is 0 for powers of two."""
    low = 1 << (bits.bit_length() - 1)
    return low, bits - low


def block_size(bits: int) -> int:
    """Rows hold a whole number of this many codes, so a slice of blocks is a slice of columns."""
    return 64 if planes(bits)[1] else 32


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., K] to int32 [..., K * bits / 32]. K is a multiple of `block_size(bits)`."""
    low, high = planes(bits)
    if not high:
        return _join(codes, bits, 8 // bits).contiguous().view(torch.int32)
    blocks = codes.unflatten(-1, (-1, block_size(bits)))
    served = (blocks >> low).unflatten(-1, (-1, low // high, 32 // low))
    fields = _join(served.transpose(-1, -2).flatten(-3), high, low // high)
    return pack(torch.cat([blocks & ((1 << low) - 1), fields], -1).flatten(-2), low)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack`."""
    low, high = planes(bits)
    fields = _split(words.contiguous().view(torch.uint8), low, 8 // low)
    if not high:
        return fields
    size, ratio = block_size(bits), low // high
    blocks = fields.unflatten(-1, (-1, size + size // ratio))
    served = _split(blocks[..., size:], high, ratio).unflatten(-1, (-1, 32 // low, ratio))
    return (blocks[..., :size] | (served.transpose(-1, -2).flatten(-3) << low)).flatten(-2)


def _join(fields: Tensor, width: int, count: int) -> Tensor:
    """Merge each `count` consecutive fields into one byte, the first lowest."""
    joined = fields[..., ::count]
    for i in range(1, count):
        joined = joined | (fields[..., i::count] << (i * width))
    return joined


def _split(joined: Tensor, width: int, count: int) -> Tensor:
    if count == 1:
        return joined
    mask = (1 << width) - 1
    return torch.stack([(joined >> (i * width)) & mask for i in range(count)], -1).flatten(-2)
