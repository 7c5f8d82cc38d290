"""Remembering what was read from a model, to tell in microseconds whether any of it has changed."""

import operator
from itertools import islice, repeat
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from hf_quant_kernels import choose
from hf_quant_kernels.ops.block_checks import NotFusable, require

from .. import host
from .classes import ordinary_class

_float_geometry = operator.attrgetter("dtype", "shape")
_MISSING = object()  # differs from None, which is the entry of a bias that a module does not have


class Watch:
    """Notes all that is read through it, so that `is_unchanged` can check it again.

    Code that describes a module reads everything through a watch, and so cannot forget to check
    something later. The check runs for every token, when the weights have pushed all else out of
    the CPU's caches. So it is a few loops that stay inside C, and touch as little as they can.

    Each group of lists below holds where something was read, and what was found there.
    """

    def __init__(self) -> None:
        # Whether the caller does the work of hooks that only move arguments; see `shares.py`.
        self.skips_moving_hooks = False

        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._entries: list[Any] = []
        self._distinct_tables: dict[int, dict[str, Any]] = {}
        self._versions: object = None  # of those tables, when their entries were last compared

        self._owners: list[Any] = []
        self._names: list[str] = []
        self._attributes: list[Any] = []
        self._known_attributes: set[tuple[int, str]] = set()

        self._modules: list[nn.Module] = []
        self._classes: list[type] = []
        self._namespaces: list[dict[str, Any]] = []

        self._empty_hooks: list[dict[int, Any]] = []
        self._hooks: list[dict[int, Any]] = []
        self._hook_ids: list[list[int]] = []

        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []

        self._floats: list[Tensor] = []
        self._geometries: list[Any] = []
        self._strides: list[tuple[int, ...]] = []

        # For each tensor that was given out, by its id: the module that has it, and its name.
        self._sources: dict[int, tuple[nn.Module, str]] = {}

        self.entry(choose.state, "epoch")

    def is_unchanged(self) -> bool:
        attributes = map(getattr, self._owners, self._names, repeat(None))
        return (
            self._has_same_entries()
            and list(map(type, self._modules)) == self._classes
            and all(map(operator.is_, map(vars, self._modules), self._namespaces))
            and not any(self._empty_hooks)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and list(map(_float_geometry, self._floats)) == self._geometries
            and list(map(Tensor.stride, self._floats)) == self._strides
            and list(map(list, self._hooks)) == self._hook_ids
            and all(map(operator.is_, attributes, self._attributes))
        )

    def _has_same_entries(self) -> bool:
        versions = host.dict_versions(self._distinct_tables.values())
        if versions != self._versions:
            entries = map(dict.get, self._tables, self._keys, repeat(_MISSING))
            if not all(map(operator.is_, entries, self._entries)):
                return False
            self._versions = versions
        return True

    def entry(self, table: dict[str, Any], key: str) -> Any:
        """A dict's entry, or None."""
        self._distinct_tables[id(table)] = table
        self._tables.append(table)
        self._keys.append(key)
        self._entries.append(table.get(key, _MISSING))
        return table.get(key)

    def setting(self, module: nn.Module, name: str) -> Any:
        """A module's plain attribute, or None."""
        return self.entry(vars(module), name)

    def attribute(self, owner: Any, name: str) -> Any:
        """An attribute, or None, of something that many modules share, such as a config."""
        value = getattr(owner, name, None)
        if (id(owner), name) not in self._known_attributes:
            self._known_attributes.add((id(owner), name))
            self._owners.append(owner)
            self._names.append(name)
            self._attributes.append(value)
        return value

    def has_own_code(self, owner: type | ModuleType, name: str) -> bool:
        """See `host.is_own_code`."""
        function = self.attribute(owner, name)
        if isinstance(function, nn.Module):  # a kernel from the Hub is put in place of its forward
            self.setting(function, "forward")
        return host.is_own_code(owner, name)

    def tensor(self, module: nn.Module, name: str) -> Tensor | None:
        """A parameter or buffer, or None.

        The result shares the memory and keeps it alive, so no other tensor can get its address.
        """
        tensor = self.entry(host.tensor_table(module, name), name)
        if tensor is None:
            # A parametrization, for one, takes the parameter away and computes the attribute.
            require(getattr(module, name, None) is None, f"a {name} is not a plain parameter")
            return None
        require(type(tensor) in (Tensor, nn.Parameter), "a weight is sharded, or is a subclass")
        require(not tensor.is_meta, "a weight is offloaded")
        self._tensors.append(tensor)
        self._addresses.append(tensor.data_ptr())
        if tensor.is_floating_point():
            self._floats.append(tensor)
            self._geometries.append(_float_geometry(tensor))
            self._strides.append(tensor.stride())
        shared = tensor.detach()
        self._sources[id(shared)] = module, name
        return shared

    def source(self, tensor: Tensor) -> tuple[nn.Module, str]:
        """Where a result of `tensor` came from. It must have stayed alive since."""
        return self._sources[id(tensor)]

    def modules(self) -> list[nn.Module]:
        """The results of `child`."""
        return self._modules

    def entries_by_table(self) -> dict[int, dict[str, Any]]:
        """What was found in each dict that was read, by the dict's id."""
        found: dict[int, dict[str, Any]] = {}
        for table, key, entry in zip(self._tables, self._keys, self._entries, strict=True):
            if entry is not _MISSING:
                found.setdefault(id(table), {})[key] = entry
        return found

    def child(self, parent: nn.Module, name: str) -> Any:
        """A submodule whose call would compute its class's `forward` and nothing else."""
        module = self.entry(host.submodule_table(parent), name)
        require(module is not None, f"{name} is missing")
        self._modules.append(module)
        self._classes.append(type(module))
        self._namespaces.append(vars(module))
        for override in host.CALL_OVERRIDES:
            if self.setting(module, override) and not self._may_skip(module, override):
                raise NotFusable(f"{_label(name)} {_what_overrides(module)}")
        # Some code gives a module a new dict of hooks or tensors, in place of changing its own.
        for table in host.CONTENT_TABLES:
            self.setting(module, table)
        for table in host.HOOK_TABLES:
            if hooks := self.setting(module, table):
                self._hooks.append(hooks)
                self._hook_ids.append(list(hooks))
            else:
                self._empty_hooks.append(hooks)
        require(not host.has_hooks(module), f"{_label(name)} has a hook")
        for method in ("__call__", "forward"):
            # A fused block has two classes that could be patched: `type(block)`, and its base.
            classes = {type(module), ordinary_class(module)}
            is_own = all(self.has_own_code(each, method) for each in classes)
            require(is_own, f"{_label(name)} runs another package's code")
        return module

    def _may_skip(self, module: nn.Module, override: str) -> bool:
        if override != "forward":
            return False
        if host.is_equivalent_kernel(module, vars(module)[override]):
            return True
        hook = host.moving_hook(module) if self.skips_moving_hooks else None
        if hook is None:
            return False
        for name in host.HOOK_ATTRIBUTES:
            self.setting(module, name)
        for name in host.HOOK_SETTINGS:
            self.entry(vars(hook), name)
        return True

    def children(self, parent: nn.Module, first: int, end: int) -> list[Any]:
        """Modules `first` to `end - 1` of a list."""
        names = islice(host.submodule_table(parent), first, end)
        return [self.child(parent, name) for name in names]


def _what_overrides(module: nn.Module) -> str:
    if host.is_offloaded_module(module):
        return "is offloaded"
    # Once any part of a model is offloaded, Accelerate hooks all its modules.
    is_accelerates = host.innermost_forward(module) != "forward"
    return "has Accelerate's hook" if is_accelerates else "has a replaced forward"


def _label(name: str) -> str:
    return f"layer {name}" if name.isdigit() else name
