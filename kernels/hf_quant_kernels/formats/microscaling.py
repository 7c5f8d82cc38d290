"""OCP microscaling: 32 small floats share one power-of-two scale, stored as an E8M0 byte."""

import math

import torch
from torch import Tensor

from .elements import Element

BLOCK_SIZE = 32
SCALE_MODES = ("even", "floor")
E8M0_NAN = 255


def block_scale(absmax: Tensor, element: Element, mode: str) -> Tensor:
    """The E8M0 scale for each block's largest magnitude, or E8M0_NAN where that is not finite."""
    bits = absmax.view(torch.int32) & 0x7FFFFFFF
    if mode == "even":
        # Round to the element's precision first, so that a maximum just under a power of two
        # is not clipped.
        bits = bits + (1 << (22 - element.mantissa_bits))
    byte = ((bits >> 23) - int(math.log2(element.largest))).clamp_(0, E8M0_NAN - 1)
    return torch.where(absmax.isfinite(), byte, E8M0_NAN).to(torch.uint8)


def decode_e8m0(byte: Tensor) -> Tensor:
    """2 ** (byte - 127) as float32. Byte 0 is a subnormal, and 255 is NaN."""
    bits = byte.int() << 23
    return torch.where((byte == 0) | (byte == E8M0_NAN), bits | (1 << 22), bits).view(torch.float32)


def encode_e8m0(scale: Tensor) -> Tensor:
    """The byte of a float32 power of two; 0 for anything under 2 ** -126."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)
