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


def bind(request: Request, plan: TilePlan, *example: Any) -> Kernel | None:
    # A dense plan ends in PyTorch's own product, which cannot be replayed.
    if not launch.can_skip_dispatch() or plan.kernel == "dense" or request.op not in BINDERS:
        return None
    return BINDERS[request.op](request, plan, *example)


def _sizes(tensors: Sequence[Tensor | None]) -> tuple[int | None, ...]:
    return tuple(None if tensor is None else tensor.nbytes for tensor in tensors)


def _addresses(
    tensors: Sequence[Any], sizes: tuple[int | None, ...], device: torch.device
) -> list[int] | None:
    """The tensors' addresses, or None unless each is memory that the kernels may index."""
    addresses = []
    for tensor, size in zip(tensors, sizes, strict=True):
        if tensor is None:
            if size is not None:
                return None
        elif tensor.nbytes == size and tensor.device == device and tensor.is_contiguous():
            addresses.append(address := tensor.data_ptr())
            if address % ALIGNMENT:
                return None
        else:
            return None
    return addresses


def _linear(
    request: Request, plan: TilePlan, first_x: Tensor, first_weight: PackedWeight, _: object
) -> Kernel:
    """Layers of one shape share this function, though only some of them may have a bias."""
    layout, device = first_weight.layout, request.device
    shape, sizes = (*first_x.shape[:-1], layout.rows), _sizes((first_x, *first_weight.tensors))
    by_bias_dtype: dict[torch.dtype | None, tuple[Replay, tuple[int | None, ...]]] = {}

    def run(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor | None:
        if bias is not None and bias.shape != shape[-1:]:
            return None
        bias_dtype = None if bias is None else bias.dtype
        if bias_dtype not in by_bias_dtype:
            if not guard.is_trusted(request, plan, None):
                return None
            example = x.reshape(-1, layout.columns), PackedWeight.empty(layout, "meta"), bias
            replay = Replay(build(request, plan), example, shape, device)
            by_bias_dtype[bias_dtype] = replay, sizes + _sizes([bias])
        replay, all_sizes = by_bias_dtype[bias_dtype]
        addresses = _addresses((x, *weight[1:], bias), all_sizes, device)
        return None if addresses is None else replay(x, addresses)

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
        return replay(x, addresses)

    return run


BINDERS: dict[str, Callable[..., Kernel | None]] = {
    "linear": _linear,
    "head": _linear,
    "experts_block": _experts_block,
}
