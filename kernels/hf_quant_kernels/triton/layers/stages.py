"""A decoder layer as a sequence of steps, cut into the stages that are recorded whole.

A layer ends with the first norm of the next, which shares a launch with its last residual sum.
Every stage is called as `(steps, block, hidden, x, cached, place)`, and returns a tuple of tensors.
`hidden` is the float32 hidden state [rows, width], and x [batch, tokens, columns] is the input of
the stage's first product.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...blocks import DecoderLayer, Mlp, Moe, Norm
from .attention import Cached, Place
from .steps import Branch, Steps

Stage = Callable[..., tuple[Tensor, ...]]


class Block(NamedTuple):
    """A layer, with what it must know of the one after it."""

    layer: DecoderLayer
    next_norm: Norm | None
    is_last: bool


def enter(steps: Steps, block: Block, hidden: None, x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """The `hidden` and x of the first layer, from the stack's input."""
    return steps.add_and_norm(x.flatten(0, 1), None, None, 1.0, block.layer.before_attention)


def whole_layer(
    steps: Steps, block: Block, hidden: Tensor, x: Tensor, cached: Cached, place: Place
) -> tuple[Tensor, ...]:
    """The `hidden` and x of the next layer. The last layer gives only the stack's result."""
    layer = block.layer
    attended = steps.attend(_qkv(steps, layer, x), layer.heads, layer.scoring, cached, place)
    return after_attention(steps, block, hidden, attended)


def before_attention(
    steps: Steps, block: Block, hidden: Tensor, x: Tensor, cached: Cached, place: Place
) -> tuple[Tensor, ...]:
    """The queries. A quantized cache has its own attention, between this stage and the next."""
    layer = block.layer
    return (steps.rotary_append(_qkv(steps, layer, x), layer.heads, cached, place),)


def after_attention(
    steps: Steps, block: Block, hidden: Tensor, x: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    layer, scale, mlp = block.layer, block.layer.residual_scale, block.layer.mlp
    branch = Branch(steps.project(x.view(len(hidden), -1), [layer.output], torch.float32))
    hidden, x = steps.add_and_norm(hidden, branch, layer.after_attention, scale, layer.before_mlp)
    if isinstance(mlp, Moe):
        branch = _experts(steps, mlp, x)
    elif block.is_last and layer.after_mlp is None:  # no norm is left to share a launch with
        inner = steps.project_gated(x, mlp.up, str(mlp.gate))
        return (steps.project(inner, [mlp.down], x.dtype, hidden, scale),)
    else:
        branch = Branch(_mlp(steps, mlp, x))
    state = steps.add_and_norm(hidden, branch, layer.after_mlp, scale, block.next_norm)
    return state[1:] if block.is_last else state


def _qkv(steps: Steps, layer: DecoderLayer, x: Tensor) -> Tensor:
    return steps.project(x.flatten(0, 1), layer.qkv, torch.float32).unflatten(0, x.shape[:2])


def _mlp(steps: Steps, mlp: Mlp, x: Tensor) -> Tensor:
    return steps.project(steps.project_gated(x, mlp.up, str(mlp.gate)), [mlp.down], torch.float32)


def _experts(steps: Steps, moe: Moe, x: Tensor) -> Branch:
    logits = steps.project(x, [moe.router.projection], torch.float32)
    ids, routing = steps.pick_experts(logits, moe.router)
    branch = Branch(steps.run_experts(x, moe.experts, ids), routing)
    if moe.shared is None:
        return branch
    logit = None if moe.shared_gate is None else steps.project(x, [moe.shared_gate], torch.float32)
    return branch._replace(shared=_mlp(steps, moe.shared, x), shared_logit=logit)
