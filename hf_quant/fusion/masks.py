"""Turning Transformers' attention masks into those that the kernels take."""

from typing import Any

import torch
from torch import Tensor

# Adding this to a score leaves nothing of the score, but does not hide its key from a kernel.
_SWAMPING = -(2.0**100)


def as_float32(argument: Any) -> Any:
    """Widen an argument that is a float tensor. A mask's lowest number stays the lowest."""
    if not isinstance(argument, Tensor) or not argument.is_floating_point():
        return argument
    is_lowest = argument == torch.finfo(argument.dtype).min
    return argument.float().masked_fill(is_lowest, torch.finfo(torch.float32).min)


def with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    """A float mask that also adds a position bias to the scores."""
    if mask is not None:
        lowest = torch.finfo(bias.dtype).min
        bias = bias + mask if mask.is_floating_point() else bias.where(mask, lowest)
    return bias.contiguous()


def with_even_blind_rows(mask: Tensor | None) -> Tensor | None:
    """Make a query that a float mask lets see no key, such as padding, weigh all keys evenly.

    PyTorch does that, as it only adds the mask, while the kernels would give zeros. The result at
    padding matters to a loss, and to models that mix tokens outside attention.
    """
    if type(mask) is not Tensor or not mask.is_floating_point() or not mask.numel():
        return mask
    # Asking a GPU whether there is such a query would wait for it.
    if mask.is_cpu and mask.amax(-1).min().item() > torch.finfo(mask.dtype).min:
        return mask
    return without_blind_rows(mask)


def without_blind_rows(mask: Tensor) -> Tensor:
    """`with_even_blind_rows` for a float mask, always as a float32 copy."""
    lowest, highest = torch.finfo(mask.dtype).min, mask.amax(-1, keepdim=True)
    swamped = (highest == lowest) & (mask == lowest)
    return as_float32(mask).masked_fill(swamped, _SWAMPING)
