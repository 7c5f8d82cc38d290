"""Turning a float module into a quantized one and back, in place."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_quant_kernels.formats import Layout

from .. import host
from .embedding import PackedEmbedding
from .experts import PackedExperts
from .families import (
    DbrxRouting,
    PackedDbrxGlu,
    PackedLlama4Experts,
    PackedLongcatExperts,
    PackedSharedExperts,
    PackedSortedExperts,
    PackedStepExperts,
)
from .linear import PackedLinear
from .module import Orientation, PackedModule, Slot, placeholder, quantized_class

KINDS: tuple[type[PackedModule], ...] = (
    PackedLinear,
    PackedEmbedding,
    PackedStepExperts,  # before its base class, so that a packed module finds its own kind
    PackedExperts,
    PackedLongcatExperts,
    PackedLlama4Experts,
    PackedSharedExperts,
    PackedSortedExperts,
    PackedDbrxGlu,
)


class Site(NamedTuple):
    """A weight that can be packed, and where it is."""

    name: str
    module: Any
    parent: Any
    attribute: str
    kind: type[PackedModule]
    orientation: Orientation

    @property
    def is_packed(self) -> bool:
        return isinstance(self.module, PackedModule) and self.attribute in self.module.slots

    @property
    def slot(self) -> Slot:
        return self.module.slots[self.attribute]

    @property
    def source(self) -> nn.Parameter | None:
        """The float parameter. A packed weight has one only while its model loads."""
        return self.module._parameters.get(self.attribute)

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        if self.is_packed:
            return self.slot.layout.shape
        return tuple(
            self.orientation.to_matrices(getattr(self.module, self.attribute).detach()).shape
        )


def find_sites(model: nn.Module) -> dict[str, Site]:
    """Every weight that is or could be packed. A module that is used twice appears twice."""
    sites = {}
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, module in modules.items():
        # PEFT's wrappers stand between a module and its parent.
        outer = path.partition(".base_layer")[0]
        parent = modules[outer.rpartition(".")[0]] if path else None
        for kind, attribute, orientation in _weights_of(module):
            name = f"{path}.{attribute}" if path else attribute
            sites[name] = Site(name, module, parent, attribute, kind, orientation)
    return sites


def _weights_of(module: nn.Module) -> list[tuple[type[PackedModule], str, Orientation]]:
    if isinstance(module, PackedModule):
        kind = next(kind for kind in KINDS if isinstance(module, kind))
        packed = {name: slot.orientation for name, slot in module.slots.items()}
        return [(kind, *each) for each in {**(kind.accepts(module) or {}), **packed}.items()]
    for kind in KINDS:
        weights = kind.accepts(module)
        if weights and all(_is_plain(module._parameters.get(name)) for name in weights):
            return [(kind, *each) for each in weights.items()]
    return []


def _is_plain(weight: Tensor | None) -> bool:
    """Not parametrized, pruned, lazy, sharded or already quantized by another library."""
    return (
        type(weight) is nn.Parameter
        and weight.is_floating_point()
        and weight.element_size() > 1
        and weight.dim() in (2, 3)
        and weight.numel() > 0
    )


def add_slot(site: Site, layout: Layout, backend: str, is_head: bool) -> None:
    """Give the module a packed weight on the meta device, beside the float one."""
    module, source = site.module, getattr(site.module, site.attribute)
    if site.is_packed:  # a module that is used twice
        return
    if not isinstance(module, PackedModule):
        host.change_class(module, quantized_class(site.kind, type(module)))
        vars(module).update(slots={}, float_order=tuple(module._parameters), backend=backend)
        if is_head:
            module.op = "head"
        if site.kind is PackedDbrxGlu:
            site.parent.float_class = type(site.parent)
            host.change_class(site.parent, DbrxRouting)
    slot = Slot(site.attribute, site.orientation, tuple(source.shape), source.dtype, layout)
    module.slots[site.attribute] = slot
    module.set_packed(site.attribute, placeholder(layout))


def drop_source(site: Site) -> None:
    site.module._parameters.pop(site.attribute, None)


def remove_slot(site: Site, weight: nn.Parameter) -> None:
    """Put a float weight in place of the packed one. The last one restores the module's class."""
    module = site.module
    if not site.is_packed:
        return
    for name in module.slots.pop(site.attribute).names:
        module._parameters.pop(name, None)
    parameters = {**module._parameters, site.attribute: weight}
    ordered = {name: parameters[name] for name in module.float_order if name in parameters}
    module._parameters = ordered | parameters
    if not module.slots:
        for name in ("slots", "float_order", "backend", "op", "is_loading"):
            vars(module).pop(name, None)
        host.change_class(module, module.float_class)
        if site.kind is PackedDbrxGlu:
            host.change_class(site.parent, vars(site.parent).pop("float_class"))
