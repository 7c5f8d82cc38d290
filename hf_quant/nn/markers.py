"""A *marker* is the one-element tensor that a checkpoint holds under a packed weight's float name.

Without the plugin, Transformers would ignore the packed tensors and initialise the weight at
random. The marker's wrong shape makes it raise instead. The value is NaN, so that a loader that
broadcasts it gives no plausible result either. The NaN's spare bits hold a tag for the format,
because the tensors of several formats have the same shapes.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format

MARKER_SHAPE = (1,)
QUIET_NAN = 0x7FC00000
TAG_MASK = 0x1FFF  # the bits that a cast to either 16-bit float clears


def format_tag(fmt: Format) -> int:
    """A nonzero hash of the format. Saved files hold it, so the formula must never change."""
    return 1 + zlib.crc32(f"{fmt.weights} {fmt.scale_dtype}".encode()) % TAG_MASK


def make_marker(fmt: Format) -> Tensor:
    bits = torch.full(MARKER_SHAPE, QUIET_NAN | format_tag(fmt), dtype=torch.int32, device="cpu")
    return bits.view(torch.float32)


def is_marker(value: Any) -> bool:
    has_shape = isinstance(value, Tensor) and value.shape == MARKER_SHAPE and not value.is_meta
    return has_shape and bool(value.isnan())


def marker_tag(marker: Tensor) -> int | None:
    """The marker's format tag, or None if it has no tag or a cast has removed it."""
    if marker.dtype != torch.float32:
        return None
    bits = int(marker.clone().view(torch.int32))  # a copy, as bytes in a file need not be aligned
    tag = bits & TAG_MASK
    return tag if tag and bits == QUIET_NAN | tag else None
