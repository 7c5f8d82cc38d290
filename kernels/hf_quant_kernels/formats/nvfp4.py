"""NVFP4: 16 FP4 codes share an E4M3 scale, which is relative to a float32 scale of their row.

    scale[n, g] = e4m3(s[n, g]) * row_scale[n]

A row of the `scales` tensor holds its groups' bytes `s`, and then its row scale, little-endian.
Other tools keep one such scale for a whole matrix. Here each row repeats it, so that matrices can
be stacked, joined and cut without changing a number.
"""

import torch
from torch import Tensor

from .elements import FP8_E4M3, decode_float

E4M3 = "e4m3"  # the `scale_dtype` of the format
GROUP_SIZE = 16
ROW_SCALE_BYTES = 4
SCALE_ELEMENT = FP8_E4M3
LARGEST_BYTE = 0x7E  # it stands for 448


def split_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """The groups' bytes [..., groups] and the float32 row scale [..., 1] in a `scales` tensor."""
    # The four bytes are put together by hand, as they need not be aligned.
    a, b, c, d = scales[..., -ROW_SCALE_BYTES:].int().split(1, -1)
    bits = (d << 24) | (c << 16) | (b << 8) | a
    return scales[..., :-ROW_SCALE_BYTES], bits.view(torch.float32)


def join_scales(scale_bytes: Tensor, row_scale: Tensor) -> Tensor:
    """The inverse of `split_scales`. The bytes must cover the groups of padding too."""
    bits = row_scale.float().view(torch.int32)
    tail = [((bits >> shift) & 255).to(torch.uint8) for shift in (0, 8, 16, 24)]
    return torch.cat([scale_bytes, *tail], -1)


def float_scales(scales: Tensor) -> Tensor:
    """The float32 scales [..., groups] that a `scales` tensor stands for."""
    scale_bytes, row_scale = split_scales(scales)
    return decode_float(scale_bytes, SCALE_ELEMENT) * row_scale


def is_nan(scale_bytes: Tensor) -> Tensor:
    """Which bytes are E4M3's two NaNs. No checkpoint may hold them, so kernels need not look."""
    return (scale_bytes & 0x7F) == 0x7F
