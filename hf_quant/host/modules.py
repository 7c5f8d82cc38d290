"""Single modules: Transformers' fused experts, and changing what a module runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers.integrations import moe

GATE_METHOD = "_apply_gate"  # on a module of fused experts
EXPERTS_SETTING = "_experts_implementation"  # on a config
NORM_METHOD = "_norm"  # the helper that `forward` calls in Gemma's norms


def experts_tables() -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts of functions that run float experts, in the order in which they are searched."""
    return moe.ALL_EXPERTS_FUNCTIONS._local_mapping, moe.ALL_EXPERTS_FUNCTIONS._global_mapping


def uses_experts_interface(module: nn.Module) -> bool:
    return all(
        hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", GATE_METHOD)
    )


def has_default_gate(experts: nn.Module) -> bool:
    # The class is asked, because under torch.compile a bound method's `__func__` is a wrapper.
    gate = vars(experts).get(GATE_METHOD) or getattr(type(experts), GATE_METHOD, None)
    return gate is moe._default_apply_gate


def apply_gate(experts: Any, hidden: Tensor) -> Tensor:
    return experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)


def change_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    """Change a module's class, and the bound `forward` that Accelerate may have stored on it."""
    old_forward = type(module).forward
    module.__class__ = new_class
    rebind_forward(module, old_forward)


def rebind_forward(module: nn.Module, old_forward: Any) -> None:
    """Where Accelerate has stored `old_forward` on a module, put the class's present `forward`."""
    for name in ("_old_forward", "forward"):
        if getattr(vars(module).get(name), "__func__", None) is old_forward:
            vars(module)[name] = type(module).forward.__get__(module)


def innermost_forward(module: nn.Module) -> str:
    """The name of the method that runs inside Accelerate's hook, with the weights in memory."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


@contextlib.contextmanager
def replaced(module: nn.Module, name: str, replacement: Any) -> Iterator[None]:
    """Set an attribute or a method on one module, then restore what the instance had before."""
    state = vars(module)
    previous = state.get(name)
    state[name] = replacement
    try:
        yield
    finally:
        # It takes one step, so that an interruption cannot leave an outer use nothing to remove.
        if previous is None:
            del state[name]
        else:
            state[name] = previous


class LocalTensorsUnderParallelism:
    """Makes Transformers' parallel styles pass `forward` plain tensors, even with gradients on."""

    _hf_quantized_needs_local_tp = True


@contextlib.contextmanager
def weights_as_saved(model: nn.Module) -> Iterator[None]:
    """Undo what running the model in this block does to its weights.

    RWKV divides some weights in place when it first runs. If it were saved like that, they would be
    divided a second time after loading.
    """
    fresh: list[Any] = [
        each for each in model.modules() if vars(each).get("layers_are_rescaled") is False
    ]
    try:
        yield
    finally:
        for module in fresh:
            module.training = True
            module._rescale_layers()
