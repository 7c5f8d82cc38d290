"""Turning a model's loop over its layers into one call, for that loop alone.

A family's `forward` is known to do nothing between its layers. So it is run on a view of the model
whose layers are stand-ins: each notes its arguments, and the last runs all the real layers. Only
that `forward` holds the view. Any other code may act between the layers, and finds the real ones.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import host
from .classes import FusedModule
from .families import model_class

Arguments = dict[str, Any]

_wrappers: dict[str, Callable[..., Any]] = {}  # by family


class RunsAllLayers(FusedModule):
    """A list of layers that can be called once for all of them."""

    def run(self, x: Tensor, calls: list[Arguments]) -> Tensor:
        """Run the first layers in turn, each with its own entry of `calls`."""
        raise NotImplementedError


def wrap_forward(family: str) -> None:
    """Wrap the `forward` of the family's model, once, unless it is another package's."""
    cls = model_class(family)
    if family not in _wrappers and host.is_own_code(cls, "forward"):
        _forward_patch(cls).apply()
        _wrappers[family] = cls.forward


def has_wrapped_forward(model: nn.Module, family: str) -> bool:
    """Whether calling the model is known to reach the wrapper."""
    wrapper, forward = _wrappers.get(family), getattr(model, host.innermost_forward(model))

    def is_wrapper(function: Any) -> bool:
        return getattr(function, "__func__", function) is wrapper

    return is_wrapper(inspect.unwrap(forward, stop=is_wrapper))


@functools.cache
def _forward_patch(cls: type) -> host.PatchSet:
    patch = host.FORWARD_PATCH.for_class(cls)
    patch.wraps(f"{cls.__name__}.forward")(_forward)
    return patch


def _forward(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    layers = host.submodule_table(model).get("layers")
    if torch.is_grad_enabled() or not isinstance(layers, RunsAllLayers):
        return original(model, *args, **kwargs)
    if not torch.compiler.is_compiling():
        return original(_View(model, StandIns(layers)), *args, **kwargs)
    for_tracing = layers.fusion_memo.for_tracing
    if not torch.compiler.is_dynamo_compiling() or for_tracing.rehearsal is None:
        return original(model, *args, **kwargs)
    # Dynamo cannot be relied on to follow a view, so the list itself gives the stand-ins, once. No
    # `finally` may clear the flag: at a graph break inside one, such as a dynamic rotary embedding
    # makes, Dynamo would run this function eagerly, and then fail on the view.
    for_tracing.is_gathering = True
    out = original(model, *args, **kwargs)
    for_tracing.is_gathering = False
    return out


class _View:
    """The model in every attribute but `layers`, also in `__class__`."""

    __slots__ = ("parts",)

    def __init__(self, model: nn.Module, layers: "StandIns") -> None:
        object.__setattr__(self, "parts", (model, layers))

    def __getattribute__(self, name: str) -> Any:
        model, layers = object.__getattribute__(self, "parts")
        return layers if name == "layers" else getattr(model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "parts")[0], name, value)


class StandIns:
    """Only a slice of the first layers gives stand-ins. Any other use gives the real layers."""

    def __init__(self, layers: Any) -> None:
        self._layers = layers

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: Any) -> Any:
        layers = self._layers
        if not isinstance(index, slice) or index.start or index.step:
            return layers[index]
        count = len(range(len(layers))[index])
        calls: list[Arguments] = []

        def stand_in(hidden_states: Tensor, **arguments: Any) -> Tensor:
            calls.append(arguments)
            return hidden_states if len(calls) < count else layers.run(hidden_states, calls)

        return [stand_in] * count
