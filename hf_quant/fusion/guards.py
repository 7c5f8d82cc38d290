"""How traced code finds the weights of fused layers, and sees that the layers are as they were.

Dynamo cannot trace a `Watch`. Guards are the part of one that it can: the modules' classes, their
plain settings and their tensors. Checking them in traced code makes Dynamo guard on each, and makes
the weights inputs of the graph.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import host
from .watch import Watch

ABSENT = -1  # the place of a tensor that a module does not have, such as a bias


class Guard(NamedTuple):
    """What one module was like when the layers were prepared."""

    parent: int  # the number of its parent's guard; 0 stands for the list of layers
    name: str
    module_class: type[nn.Module]
    has_hub_kernel: bool  # the only `forward` of its own that a fused module can have
    settings: tuple[tuple[str, Any], ...]
    tensors: tuple[tuple[str, int], ...]  # the name of each, and its place among the weights


def make_guards(layers: nn.Module, watch: Watch, weights: list[Tensor]) -> tuple[Guard, ...] | None:
    """The guards that lead to `weights`, which `watch` gave out. None if a module is shared."""
    places: dict[nn.Module, list[tuple[str, int]]] = {}
    for place, weight in enumerate(weights):
        module, name = watch.source(weight)
        places.setdefault(module, []).append((name, place))
    watched, found = set(watch.modules()), watch.entries_by_table()
    modules: list[nn.Module] = [layers]
    guards = []
    for number, parent in enumerate(modules):  # the list grows as the loop runs
        for name, module in host.submodule_table(parent).items():
            if module not in watched:
                continue
            entries = found.get(id(vars(module)), {})
            settings = [
                (key, value)
                for key, value in entries.items()
                if isinstance(value, int | float | str)
            ]
            tensors = places.get(module, [])
            if (
                "bias" in found.get(id(host.tensor_table(module, "bias")), {})
                and module.bias is None
            ):
                tensors = [*tensors, ("bias", ABSENT)]
            modules.append(module)
            kind = type(module), "forward" in entries
            guards.append(Guard(number, name, *kind, tuple(settings), tuple(tensors)))
    reached = sorted(place for each in guards for _, place in each.tensors if place != ABSENT)
    return tuple(guards) if reached == list(range(len(weights))) else None


def guarded_weights(layers: nn.Module, guards: tuple[Guard, ...], count: int) -> list[Any] | None:
    """The `count` weights as the modules now hold them, or None if a module has changed."""
    modules, weights = [layers], [None] * count
    for parent, name, module_class, has_hub_kernel, settings, tensors in guards:
        module = host.submodule_table(modules[parent]).get(name)
        if (
            type(module) is not module_class
            or host.has_hooks(module)
            or ("forward" in module.__dict__) != has_hub_kernel
        ):
            return None
        for key, value in settings:
            if getattr(module, key) != value:
                return None
        for key, place in tensors:
            tensor = getattr(module, key)
            if (tensor is None) != (place == ABSENT):
                return None
            if place != ABSENT:
                weights[place] = tensor
        modules.append(module)
    return weights
