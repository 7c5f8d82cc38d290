"""A whole gated experts block as one operation: a shortcut for inference, with no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import require_choice
from ..choose import find_shortcut, remember_repeat, repeats
from ..formats import Layout, PackedWeight
from ..formats.table import MX_FAMILIES
from ..gates import GATES
from .product import as_ids, check_input, check_routing, experts
from .tracing import autocast_dtype, is_plain_call, is_traced, op_without_gradient


def experts_block(
    x: Tensor,
    up: PackedWeight,
    down: PackedWeight,
    expert_ids: Tensor,
    routing: Tensor,
    gate: str,
    backend: str = "auto",
) -> Tensor:
    """The sum over k of `routing[t, k] * down(gate(g) * u)`, where `g, u` are the halves of
    `up(x[t])` and both weights are those of expert `expert_ids[t, k]`."""
    if is_plain_call(x, None):
        repeat = repeats.get(_repeat_key(x, up, down, expert_ids, routing, gate, backend))
        if (
            repeat is not None
            and (out := repeat(x, up, down, expert_ids, routing, gate)) is not None
        ):
            return out
    require_choice("gate", gate, tuple(GATES))
    check_input(x, up.layout)
    check_routing(x, expert_ids)
    if expert_ids.dim() != 2 or routing.shape != expert_ids.shape:
        raise ValueError(
            f"Expected expert ids and routing weights of one shape [T, k], got "
            f"{tuple(expert_ids.shape)} and {tuple(routing.shape)}."
        )
    if dtype := autocast_dtype(x):
        with torch.autocast(x.device.type, enabled=False):
            return experts_block(x.to(dtype), up, down, expert_ids, routing, gate, backend).to(
                x.dtype
            )
    if is_traced(x):
        keys = up.layout.key, down.layout.key
        return _block_op(
            x, [*up.tensors], [*down.tensors], expert_ids, routing, *keys, gate, backend
        )
    return _block(x, up, down, expert_ids, routing, gate, backend)


def _repeat_key(
    x: Tensor, up: PackedWeight, down: PackedWeight, ids: Tensor, routing: Tensor, *names: str
) -> tuple[object, ...]:
    inputs = x.shape, x.dtype, x.device, ids.shape, ids.dtype, routing.shape, routing.dtype
    return inputs, up.layout.key, down.layout.key, names


def _block(
    x: Tensor,
    up: PackedWeight,
    down: PackedWeight,
    ids: Tensor,
    routing: Tensor,
    gate: str,
    backend: str,
) -> Tensor:
    first, second, device = up.layout, down.layout, x.device
    if first.experts != second.experts or first.rows != 2 * second.columns:
        raise ValueError(f"Weights of shapes {first.shape} and {second.shape} do not form a block.")
    assignments = ids.numel()
    if assignments and first.experts and first.format.activations not in MX_FAMILIES:
        found = find_shortcut(
            "experts_block", "experts", device, x.dtype, assignments, first, second, backend
        )
        if found is not None:
            up.check(device)
            down.check(device)
            key = _repeat_key(x, up, down, ids, routing, gate, backend)
            remember_repeat(key, found, len(x), x, up, down, ids, routing, gate)
            routing = routing.to(device).contiguous()
            return found.kernel(x.contiguous(), up, down, as_ids(ids, device), routing, gate)
    gates, values = experts(x, up, ids, None, backend).flatten(0, 1).chunk(2, -1)
    rows = experts(GATES[gate].function(gates) * values, down, ids.flatten(), None, backend)
    return (rows.unflatten(0, ids.shape) * routing.unsqueeze(-1)).sum(1).to(x.dtype)


def _block_body(
    x: Tensor,
    up: Sequence[Tensor | None],
    down: Sequence[Tensor | None],
    ids: Tensor,
    routing: Tensor,
    up_layout: str,
    down_layout: str,
    gate: str,
    backend: str,
) -> Tensor:
    first = PackedWeight.of(Layout.from_key(up_layout), up)
    second = PackedWeight.of(Layout.from_key(down_layout), down)
    repeat = repeats.get(_repeat_key(x, first, second, ids, routing, gate, backend))
    if repeat is not None and (out := repeat(x, first, second, ids, routing, gate)) is not None:
        return out
    with torch.autocast(x.device.type, enabled=False):
        return _block(x, first, second, ids, routing, gate, backend)


def _block_fake(x: Tensor, up: Sequence[Tensor], down: Sequence[Tensor], *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], down[0].shape[-2])


_block_op = op_without_gradient("packed_experts_block", _block_body, _block_fake)
