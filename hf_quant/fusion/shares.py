"""Layers that a device map has spread over GPUs. Each GPU's share is fused by itself.

Accelerate gives every module of such a model a hook that moves its arguments to its GPU. Fused
layers skip those hooks, so the arguments are moved here, once for each share.
"""

from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import host
from .stand_ins import Arguments


class Share(NamedTuple):
    """Layers `first` to `end - 1`."""

    first: int
    end: int
    device: torch.device | None = None  # None if they take their arguments where they are


def shares_of(layers: nn.Module, count: int) -> list[Share]:
    """The first `count` layers by GPU; or all in one share, unless each has a hook for a GPU."""
    starts: list[tuple[int, Any]] = []
    for index, layer in enumerate(islice(host.submodule_table(layers).values(), count)):
        if (hook := host.moving_hook(layer)) is None:
            return [Share(0, count)]
        if not starts or hook.execution_device != starts[-1][1]:
            starts.append((index, hook.execution_device))
    devices = [torch.device(device) for _, device in starts]
    if not devices or any(device.type != "cuda" for device in devices):
        return [Share(0, count)]
    firsts = [first for first, _ in starts]
    return list(map(Share, firsts, [*firsts[1:], count], devices))


def example_for(share: Share, x: Tensor) -> Tensor:
    """A tensor like the share's input, without its values."""
    return x if share.device is None else torch.empty_like(x, device=share.device)


def moved(share: Share, x: Tensor, calls: list[Arguments]) -> tuple[Tensor, list[Arguments]]:
    """The share's input and calls, with all that fused layers read on its device."""
    device, calls = share.device, calls[share.first : share.end]
    if device is None:
        return x, calls
    copies: dict[int, Any] = {}  # layers that shared a mask or angles still do

    def move(value: Any) -> Any:
        if id(value) not in copies:
            if isinstance(value, tuple):
                copies[id(value)] = tuple(map(move, value))
            else:
                copies[id(value)] = value.to(device) if isinstance(value, Tensor) else value
        return copies[id(value)]

    names = "attention_mask", "position_embeddings"
    return x.to(device), [each | {name: move(each[name]) for name in names} for each in calls]
