"""Remembering what was read from a model, to tell in microseconds whether any of it has changed."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hf_quant_kernels import choose
from hf_quant_kernels.ops.block_checks import NotFusable, require

from .. import host
from .classes import ordinary_class

_float_geometry = operator.attrgetter("dtype", "shape")


class Watch:
    """Code that describes a module reads everything through a watch, and so cannot forget to check
    something later. The check runs for every token, so it is a few loops that stay inside C.
    """

    def __init__(self) -> None:
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._entries: list[Any] = []
        self._attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._modules: list[nn.Module] = []
        self._classes: list[type] = []
        self._empty_hooks: list[Mapping[int, Any]] = []
        self._other_hooks: list[tuple[Mapping[int, Any], list[int]]] = []
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self._floats: list[Tensor] = []
        self._geometries: list[Any] = []
        self._strides: list[tuple[int, ...]] = []
        self.entry(choose.state, "epoch")

    def is_unchanged(self) -> bool:
        entries = map(dict.get, self._tables, self._keys)
        attributes = self._attributes.values()
        return (
            all(map(operator.is_, entries, self._entries))
            and list(map(type, self._modules)) == self._classes
            and not any(self._empty_hooks)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and list(map(_float_geometry, self._floats)) == self._geometries
            and list(map(Tensor.stride, self._floats)) == self._strides
            and all(list(hooks) == ids for hooks, ids in self._other_hooks)
            and all(getattr(owner, name, None) is value for owner, name, value in attributes)
        )

    def entry(self, table: dict[str, Any], key: str) -> Any:
        """A dict's entry, or None."""
        value = table.get(key)
        self._tables.append(table)
        self._keys.append(key)
        self._entries.append(value)
        return value

    def setting(self, module: nn.Module, name: str) -> Any:
        """A module's plain attribute, or None."""
        return self.entry(vars(module), name)

    def attribute(self, owner: Any, name: str) -> Any:
        """An attribute, or None, of something that many modules share, such as a config."""
        value = getattr(owner, name, None)
        self._attributes[id(owner), name] = owner, name, value
        return value

    def tensor(self, module: nn.Module, name: str) -> Tensor | None:
        """A parameter or buffer, or None.

        The result shares the memory and keeps it alive, so no other tensor can get its address.
        """
        table: Any = module._buffers if name in module._buffers else module._parameters
        tensor = self.entry(table, name)
        if tensor is None:
            return None
        require(type(tensor) in (Tensor, nn.Parameter), "a weight is sharded, or is a subclass")
        require(not tensor.is_meta, "a weight is offloaded")
        self._tensors.append(tensor)
        self._addresses.append(tensor.data_ptr())
        if tensor.is_floating_point():
            self._floats.append(tensor)
            self._geometries.append(_float_geometry(tensor))
            self._strides.append(tensor.stride())
        return tensor.detach()

    def child(self, parent: nn.Module, name: str) -> Any:
        """A submodule whose call would run its class's `forward` and nothing else."""
        module = self.entry(parent._modules, name)
        require(module is not None, f"{name} is missing")
        self._modules.append(module)
        self._classes.append(type(module))
        for override in host.CALL_OVERRIDES:
            if self.setting(module, override) is not None:
                is_offloaded = host.is_offloaded_module(module)
                why = "is offloaded" if is_offloaded else "has a replaced forward"
                raise NotFusable(f"{_label(name)} {why}")
        for hooks in host.hook_tables(module):
            if hooks:
                self._other_hooks.append((hooks, list(hooks)))
            else:
                self._empty_hooks.append(hooks)
        require(not host.has_hooks(module), f"{_label(name)} has a hook")
        forward = self.attribute(ordinary_class(module), "forward")
        require(host.is_unpatched(forward), f"{_label(name)} runs another package's code")
        return module

    def children(self, parent: nn.Module, count: int) -> list[Any]:
        """The first `count` modules of a list."""
        return [self.child(parent, name) for name in itertools.islice(parent._modules, count)]


def _label(name: str) -> str:
    return f"layer {name}" if name.isdigit() else name
