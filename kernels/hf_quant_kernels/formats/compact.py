"""Compact scales: one byte for each group's scale, and one for its zero.

    scale[n, g] = row_scale[n] * s[n, g]        zero[n, g] = z[n, g] / 2 ** (8 - bits)

A row of the `scales` tensor holds its groups' bytes `s`, and then its row scale as a little-endian
bfloat16, which has float32's range. Both products are exact in float32.
"""

import torch
from torch import Tensor

COMPACT = "compact"  # the `scale_dtype` of such a format
COMPACT_GROUP_SIZE = 32  # at which they cost what float16 scales and zeros cost in groups of 64
ROW_SCALE_BYTES = 2
LARGEST_BYTE = 255


def zero_step(bits: int) -> float:
    """The distance between two zeros that a byte can hold, in codes."""
    return 2.0 ** (bits - 8)


def split_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """The groups' bytes [..., groups] and the float32 row scale [..., 1] in a `scales` tensor."""
    # The two bytes are put together by hand, as they may lie at an odd address.
    low, high = scales[..., -ROW_SCALE_BYTES:].int().split(1, -1)
    return scales[..., :-ROW_SCALE_BYTES], ((high << 24) | (low << 16)).view(torch.float32)


def join_scales(multiples: Tensor, row_scale: Tensor) -> Tensor:
    """The inverse of `split_scales`. The row scale must already be a bfloat16 value."""
    bits = row_scale.float().view(torch.int32)
    parts = (multiples, (bits >> 16) & 255, (bits >> 24) & 255)
    return torch.cat([part.to(torch.uint8) for part in parts], -1)
