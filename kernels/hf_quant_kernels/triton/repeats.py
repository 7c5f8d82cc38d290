"""This backend's `Implementation.bind`: quick versions of the calls that decoding repeats.

Each returns None for a call that it cannot replay, which then takes the operator's checked path.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import PackedWeight
from ..implementation import Kernel, Request
from . import guard, launch
from .operations import build
from .replay import ALIGNMENT, Replay
from .tiles import TilePlan
from .variants import BlockSettings

Sizes = tuple[tuple[int, int], ...]


def bind(request: Request, plan: TilePlan, *example: Any) -> Kernel | None:
    # A dense plan ends in PyTorch's own product, which cannot be replayed.
    if not launch.can_skip_dispatch() or plan.kernel == "dense" or request.op not in BINDERS:
        return None
    return BINDERS[request.op](request, plan, *example)


def _sizes(tensors: Sequence[Tensor | None]) -> Sizes:
    """The place and the size in bytes of each tensor that is there."""
    return tuple((i, tensor.nbytes) for i, tensor in enumerate(tensors) if tensor is not None)


def _addresses(tensors: Sequence[Any], sizes: Sizes, device: torch.device) -> list[int] | None:
    """The addresses of the tensors that `sizes` names, or None unless each is memory that the
    kernels may index."""
    addresses = []
    for place, size in sizes:
        tensor = tensors[place]
        if tensor is None or tensor.nbytes != size or tensor.device != device:
            return None
        addresses.append(address := tensor.data_ptr())
        if address % ALIGNMENT or not tensor.is_contiguous():
            return None
    return addresses


def _linear(
    request: Request, plan: TilePlan, first_x: Tensor, first_weight: PackedWeight, _: object
) -> Kernel:
    """Layers of one shape share this function, though only some of them may have a bias."""
    layout, device = first_weight.layout, request.device
    shape, sizes = (*first_x.shape[:-1], layout.rows), _sizes((None, *first_weight.tensors))
    by_bias_dtype: dict[torch.dtype | None, Replay] = {}

    def run(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor | None:
        addresses, address = _addresses(weight, sizes, device), x.data_ptr()
        if addresses is None or address % ALIGNMENT or not x.is_contiguous():
            return None
        addresses.insert(0, address)
        bias_dtype = None
        if bias is not None:
            added, bias_dtype = _addresses((bias,), ((0, bias.nbytes),), device), bias.dtype
            if added is None or bias.shape != shape[-1:]:
                return None
            addresses += added
        replay = by_bias_dtype.get(bias_dtype)
        if replay is None:
            if not guard.is_trusted(request, plan, None):
                return None
            example = x.reshape(-1, layout.columns), PackedWeight.empty(layout, "meta"), bias
            replay = Replay(build(request, plan), example, shape, device)
            by_bias_dtype[bias_dtype] = replay
        return replay.call(x, addresses)

    return run


def _experts_block(
    request: Request,
    plan: TilePlan,
    first_x: Tensor,
    first_up: PackedWeight,
    first_down: PackedWeight,
    first_ids: Tensor,
    first_routing: Tensor,
    gate: str,
) -> Kernel | None:
    if first_ids.dtype != torch.int64:
        return None
    settings, device = BlockSettings(first_down.layout.key, gate), request.device
    sizes = _sizes((first_x, *first_up.tensors, *first_down.tensors, first_ids, first_routing))
    replay: Replay | None = None

    def run(
        x: Tensor, up: PackedWeight, down: PackedWeight, ids: Tensor, routing: Tensor, gate: str
    ) -> Tensor | None:
        nonlocal replay
        addresses = _addresses((x, *up[1:], *down[1:], ids, routing), sizes, device)
        if addresses is None:
            return None
        if replay is None:
            if not guard.is_trusted(request, plan, settings):
                return None
            weights = (PackedWeight.empty(each.layout, "meta") for each in (up, down))
            example, shape = (x, *weights, ids, routing, gate), (len(x), down.layout.rows)
            replay = Replay(build(request, plan, settings), example, shape, device)
        return replay.call(x, addresses)

    return run


BINDERS: dict[str, Callable[..., Kernel | None]] = {
    "linear": _linear,
    "head": _linear,
    "experts_block": _experts_block,
}
