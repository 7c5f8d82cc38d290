"""Finding a model's quantizable weights, and turning their modules into packed ones and back.

A weight is packed in two steps. `add_slot` changes the module's class and gives it placeholders,
and `install` puts the packed tensors in and drops the float parameter. `remove_slot` undoes both.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_quant_kernels.formats import Layout, PackedWeight

from .. import host
from .embedding import PackedEmbedding
from .experts import PackedExperts
from .families import (
    PackedDbrxGlu,
    PackedLlama4Experts,
    PackedLongcatExperts,
    PackedSharedExperts,
    PackedSortedExperts,
    PackedStepExperts,
)
from .linear import PackedLinear
from .module import Orientation, PackedModule, Slot, frozen, quantized_class
from .state_dicts import compact_and_float

KINDS: tuple[type[PackedModule], ...] = (
    PackedLinear,
    PackedEmbedding,
    PackedStepExperts,  # before its base class, since the first kind that matches is taken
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
    def float_parameter(self) -> nn.Parameter | None:
        """A packed weight has a float parameter only between `add_slot` and `install`."""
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


def packed_sites(model: nn.Module) -> list[Site]:
    return [site for site in find_sites(model).values() if site.is_packed]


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
    """Whether this is an ordinary float parameter: not pruned, lazy, sharded or quantized."""
    return (
        type(weight) is nn.Parameter
        and weight.is_floating_point()
        and weight.element_size() > 1
        and weight.dim() in (2, 3)
        and weight.numel() > 0
    )


def add_slot(site: Site, layout: Layout, backend: str, is_head: bool) -> None:
    """Give the module a packed weight on the meta device, beside the float one."""
    if site.is_packed:  # a module that is used twice has two sites
        return
    module, weight = site.module, getattr(site.module, site.attribute)
    if not isinstance(module, PackedModule):
        host.change_class(module, quantized_class(site.kind, type(module)))
        vars(module).update(slots={}, float_order=tuple(module._parameters), backend=backend)
        if is_head:
            module.op = "head"
        if site.kind.parent_class is not None:
            site.parent.float_class = type(site.parent)
            host.change_class(site.parent, site.kind.parent_class)
    slot = Slot(site.attribute, site.orientation, tuple(weight.shape), weight.dtype, layout)
    slot.alternatives = compact_and_float(layout) if layout.format.is_compact else ()
    module.slots[site.attribute] = slot
    module.set_packed(site.attribute, PackedWeight.empty(layout, "meta"))


def install(sites: Iterable[Site], weight: PackedWeight) -> None:
    """Make `weight` the value of these sites, which have slots and are tied if there are several.

    It replaces their float parameter, their placeholders or an earlier packed weight of any layout.
    A module that already holds a packed weight keeps the new one in the same place, be that a
    device or Accelerate's offload store.
    """
    sites = list(sites)
    held = sites[0].module.packed(sites[0].attribute).qweight
    shared = weight.map(lambda part: frozen(part if held.is_meta else part.to(held.device)))
    for site in sites:
        own = shared
        if host.is_offloaded_module(site.module):
            for name, part in weight.named(site.slot.names).items():
                host.replace_offloaded(site.module, name, part)
            own = PackedWeight.empty(weight.layout, "meta")
        site.module.set_packed(site.attribute, own)
        drop_float_parameter(site)


def drop_float_parameter(site: Site) -> None:
    """Finish packing without `install`, as in a load, where Transformers fills the slot itself."""
    site.module._parameters.pop(site.attribute, None)


def remove_slot(site: Site, weight: nn.Parameter) -> None:
    """Put a float weight in place of the packed one. With no slot left, restore the class."""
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
        if site.kind.parent_class is not None:
            host.change_class(site.parent, vars(site.parent).pop("float_class"))
