"""The base class of quantized modules: how it holds packed weights and shows them as floats."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hf_quant_kernels.formats import PARTS, Layout, PackedWeight
from hf_quant_kernels.ops.decode import dequantize

from .. import host
from ..host.entry_points import activate_integrations
from .lazy_weight import LazyWeight
from .low_rank import LowRank
from .markers import format_tag, is_marker, marker_tag
from .state_dicts import change_layout, mismatches, other_layout, parts_in

FORMAT_TAGS = "hf_quant_formats"  # the key of each weight's format in a state dict's metadata


def part_names(name: str) -> tuple[str, ...]:
    """The names of the tensors that replace the float weight `name`, which may be a dotted path.

    A name is `qweight_down_proj` and not `down_proj_qweight`, because Transformers' conversion
    patterns for `down_proj` would match the latter.
    """
    path, dot, attribute = name.rpartition(".")
    suffix = "" if attribute == "weight" else f"_{attribute}"
    return tuple(f"{path}{dot}{part.name}{suffix}" for part in PARTS)


@dataclass(frozen=True)
class Orientation:
    """How a module's float weight maps to [rows, columns] or [experts, rows, columns]."""

    transposed: bool = False
    merged_experts: int | None = None  # the number of experts, if they share the first axis

    def to_matrices(self, weight: Tensor) -> Tensor:
        if self.merged_experts:
            weight = weight.unflatten(0, (self.merged_experts, -1))
        return weight.mT if self.transposed else weight

    def from_matrices(self, matrices: Tensor) -> Tensor:
        weight = matrices.mT.contiguous() if self.transposed else matrices
        return weight.flatten(0, 1) if self.merged_experts else weight

    def to_update(self, left: Tensor, right: Tensor, scale: float) -> LowRank:
        """The update that adds `scale * left @ right` to the float weight."""
        if self.merged_experts:
            left = left.unflatten(0, (self.merged_experts, -1))
            right = right.expand(self.merged_experts, -1, -1)
        return LowRank(left.mT, right.mT, scale) if self.transposed else LowRank(right, left, scale)


@dataclass
class Slot:
    """One packed weight of a module."""

    attribute: str
    orientation: Orientation
    shape: tuple[int, ...]  # of the float weight
    dtype: torch.dtype  # of the float weight; it follows the module's casts
    layout: Layout
    shard: Layout | None = None  # this rank's part of it, under tensor or expert parallelism
    # The layouts that the same settings give to other values, or gave in an earlier release. A
    # state dict may hold any of them, with scales as they are here or wider.
    alternatives: tuple[Layout, ...] = field(default=(), repr=False)
    # The slots that were tied to this one, each with its module's parameters. Those that still
    # share its tensors must follow a change of its layout.
    tied: tuple[tuple["Slot", dict[str, Any]], ...] = field(default=(), compare=False, repr=False)
    names: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.names = part_names(self.attribute)

    @property
    def float_nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def column_pieces(self) -> int:
        """Into how many pieces the ranks cut the columns. The parameters are spread for them."""
        return 1 if self.shard is None else self.layout.columns // self.shard.columns


class PackedModule(host.LocalTensorsUnderParallelism, nn.Module):
    """A module with packed weights. Each subclass is a *kind*, which packs some float classes.

    Packed tensors are frozen integer Parameters, because offloading and tying skip buffers.
    """

    # Whether the float class's `forward` still runs, and calls the kind's through `super()`.
    keeps_own_forward: ClassVar[bool] = False
    # The class that the module's parent takes, if the parent's own `forward` reads these weights.
    parent_class: ClassVar[type[nn.Module] | None] = None
    # Whether the rows of a product's input are in the order of the batch's tokens. Only then can
    # calibration tell from the attention mask which rows are padding.
    rows_follow_tokens: ClassVar[bool] = True
    op: str  # the kernel that the module asks a backend for

    float_class: type[nn.Module]
    slots: dict[str, Slot]
    # The order of the float module's parameters, on which PEFT's names for an adapter depend.
    float_order: tuple[str, ...]
    backend: str
    is_loading = False

    @staticmethod
    def accepts(module: Any) -> dict[str, Orientation] | None:
        """The weights of `module` that this kind can pack, or None if it is of another kind."""
        raise NotImplementedError

    def packed(self, attribute: str = "weight") -> PackedWeight:
        slot, get = self.slots[attribute], self._parameters.get
        qweight, scales, zeros, column_scale = slot.names
        parts: Any = get(qweight), get(scales), get(zeros), get(column_scale)
        if parts[0] is None:  # a replica of nn.DataParallel has them as plain attributes
            parts = map(vars(self).get, slot.names)
        if slot.shard is None:
            # This runs for every product, and is twice as quick as calling the class.
            return tuple.__new__(PackedWeight, (slot.layout, *parts))
        local: Any = (part.to_local() if hasattr(part, "to_local") else part for part in parts)
        return PackedWeight(slot.shard, *local)

    def set_packed(self, attribute: str, weight: PackedWeight) -> None:
        """Set a slot's parameters and nothing else. To pack a weight, use `sites.install`."""
        slot = self.slots[attribute]
        slot.layout = weight.layout
        for name, part in zip(slot.names, weight.tensors, strict=True):
            if part is None:
                self._parameters.pop(name, None)
            else:
                self._parameters[name] = part if isinstance(part, nn.Parameter) else frozen(part)

    def is_split(self, attribute: str) -> bool:
        """Whether this weight is split across ranks, by tensor parallelism or by FSDP."""
        slot = self.slots[attribute]
        return slot.shard is not None or host.is_sharded(getattr(self, slot.names[0]))

    def decode(self, attribute: str, dtype: torch.dtype | None = None) -> Tensor:
        """The float weight, shaped as the float module has it."""
        slot = self.slots[attribute]
        if self.is_split(attribute):
            raise RuntimeError(f"{attribute} is split across ranks and cannot be read as floats.")
        matrices = dequantize(self.packed(attribute), dtype or slot.dtype, self.backend)
        return slot.orientation.from_matrices(matrices)

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        slot = state.get("slots", {}).get(name)
        # While a model loads, the float parameter is still there for the loader to find.
        if slot is None or name in state["_parameters"]:
            return super().__getattr__(name)
        if torch.compiler.is_compiling():
            return self.decode(name)  # the compiler drops this if only its dtype is read
        like = torch.empty(slot.shape, dtype=slot.dtype, device="meta")
        device = getattr(self, slot.names[0]).device
        read = functools.partial(_read_weight, self, name, dtype=slot.dtype, device=device)
        # The loader runs a model's initialisers over loaded modules too; they must change nothing.
        return LazyWeight(like, device, read, self.is_loading)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("slots", ()) and name not in self._parameters:
            # PEFT gives a layer its own weight back when it unloads an adapter.
            if not (isinstance(value, LazyWeight) and value.is_whole(self, name)):
                self.__getattr__(name).data = value  # raises, as any write does
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for slot in self.slots.values():
            device = self.packed(slot.attribute).qweight.device
            if fn(torch.empty(0, dtype=torch.int32, device=device)).dtype != torch.int32:
                raise TypeError("This cast would destroy packed weights. Use .to(dtype) instead.")
            slot.dtype = fn(torch.empty(0, dtype=slot.dtype, device=device)).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            tags = {name: format_tag(slot.layout.format) for name, slot in self.slots.items()}
            destination._metadata.setdefault(prefix[:-1], {})[FORMAT_TAGS] = tags

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any, **named: Any
    ) -> None:
        faults, changes = [], []
        for name, slot in self.slots.items():
            tag = local_metadata.get(FORMAT_TAGS, {}).get(name)
            if is_marker(state_dict.get(prefix + name)):
                tag = marker_tag(state_dict.pop(prefix + name))
            given = parts_in(state_dict, prefix, slot, tag)
            state_dict.update({prefix + slot.names[index]: each for index, each in given.items()})
            found = mismatches(given, prefix, slot, tag)
            layout = other_layout(given, slot, tag) if found else None
            if layout and self._owns_memory(name, local_metadata):
                changes.append((slot, layout, given))
            else:
                faults += found
        if faults:  # copy nothing, since new codes with old scales would decode to noise
            (named["error_msgs"] if "error_msgs" in named else rest[3]).extend(faults)
            return
        for change in changes:
            change_layout(self, *change)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest, **named)

    def _owns_memory(self, attribute: str, local_metadata: Any) -> bool:
        """Whether a load puts this weight in the module alone, so that its shapes may change."""
        if self.is_split(attribute) or host.is_offloaded_module(self):
            return False
        is_assigned = local_metadata.get("assign_to_params_buffers", False)
        return is_assigned or not self.packed(attribute).qweight.is_meta

    def extra_repr(self) -> str:
        formats = (f"{name}={slot.layout.format}" for name, slot in self.slots.items())
        return ", ".join(filter(None, [self.float_class.extra_repr(self), *formats]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class is made at run time, so pickle cannot find it by name.
        kind = next(base for base in type(self).__bases__ if issubclass(base, PackedModule))
        return _blank_module, (kind, self.float_class), self.__getstate__()


def holds_packed(module: nn.Module) -> bool:
    """Whether this module, or any within it, has a packed weight."""
    return any(isinstance(each, PackedModule) for each in module.modules())


def _read_weight(module: nn.Module, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A LazyWeight's values. Its module may have been cast, moved or dequantized since."""
    if isinstance(module, PackedModule) and name in module.slots:
        return module.decode(name, dtype).to(device)
    return getattr(module, name).detach().to(device, dtype, copy=True)


_classes: dict[tuple[type, type], type[PackedModule]] = {}


def quantized_class(kind: type[PackedModule], float_class: type[nn.Module]) -> type[PackedModule]:
    """The subclass of both `kind` and `float_class`, which is made once."""
    if (kind, float_class) in _classes:
        return _classes[kind, float_class]
    own_first = kind.keeps_own_forward and not issubclass(kind, float_class)
    bases = (float_class, kind) if own_first else (kind, float_class)
    attributes = {"float_class": float_class, "__module__": __name__}
    made = type(f"Quant{float_class.__name__}", bases, attributes)
    return _classes.setdefault((kind, float_class), made)


def _blank_module(kind: type[PackedModule], float_class: type[nn.Module]) -> PackedModule:
    """Pickles call this by name, so it must keep its name and its module."""
    activate_integrations()  # unpickling may be how this process gets its first quantized model
    return object.__new__(quantized_class(kind, float_class))


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
