"""Weights that are tied share their packed tensors too."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from hf_quant_kernels.formats import PARTS, Layout

from .. import host
from .module import Slot, part_names
from .sites import Site, packed_sites


def tie_groups(model: nn.Module) -> dict[str, list[str]]:
    """For each float parameter's name, the names that share it, its own among them."""
    by_identity: dict[int, list[str]] = {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in parameters.items():
        by_identity.setdefault(id(parameter), []).append(name)
    groups = {name: group for group in by_identity.values() for name in group}
    # On the meta device, tied weights do not share a tensor yet, but the model declares the ties.
    for target, source in host.declared_ties(model).items():
        both = target in groups and source in groups
        if both and parameters[source].is_meta and groups[target] is not groups[source]:
            groups[source].extend(groups[target])
            groups.update(dict.fromkeys(groups[target], groups[source]))
    return groups


def tie_packed_tensors(model: nn.Module, layouts: Mapping[str, Layout]) -> None:
    """Replace each declared tie of weights that will be packed by one tie for each part."""

    def rewrite(target: str, source: str) -> Iterable[tuple[str, str]]:
        first, second = layouts.get(target), layouts.get(source)
        if first is None and second is None:
            return [(target, source)]
        if first is None or first != second:
            return []
        pairs = zip(part_names(target), part_names(source), first.shapes, strict=True)
        return [(one, other) for one, other, shape in pairs if shape]

    host.rewrite_ties(model, rewrite)


def tie_float_weights(model: nn.Module, packed: Iterable[Site]) -> None:
    """Replace the declared ties of these weights' parts by ties of their float weights."""
    owners = {part: site for site in packed for part in part_names(site.name)}

    def rewrite(target: str, source: str) -> Iterable[tuple[str, str]]:
        if target not in owners or source not in owners:
            return [(target, source)]
        first, second = owners[target], owners[source]
        return [(first.name, second.name)] if identity(first) == identity(second) else []

    host.rewrite_ties(model, rewrite)


def drop_stale_ties(model: nn.Module) -> None:
    """Remove the declared ties of parts that are gone. Tie their float weights if still shared."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    owners = {part_names(name)[0]: name for name in parameters}

    def rewrite(target: str, source: str) -> Iterable[tuple[str, str]]:
        if not is_part(target) or (target in parameters and source in parameters):
            return [(target, source)]
        first, second = owners.get(target), owners.get(source)
        is_tied = first and second and parameters[first] is parameters[second]
        return [(owners[target], owners[source])] if is_tied else []

    if any(is_part(name) and name not in parameters for name in _tied_names(model)):
        host.rewrite_ties(model, rewrite)


def link_tied_slots(model: nn.Module) -> None:
    """Tell each slot which others share its tensors now."""
    groups: dict[tuple[int, ...], list[tuple[Slot, dict[str, Any]]]] = {}
    for site in packed_sites(model):
        groups.setdefault(identity(site), []).append((site.slot, site.module._parameters))
    for group in groups.values():
        for slot, _ in group:
            slot.tied = tuple(each for each in group if each[0] is not slot)


def _tied_names(model: nn.Module) -> list[str]:
    return [name for pair in host.declared_ties(model).items() for name in pair]


def is_part(name: str) -> bool:
    """Whether this names one of a packed weight's tensors."""
    return name.rpartition(".")[2].startswith(tuple(part.name for part in PARTS))


def identity(site: Site) -> tuple[int, ...]:
    """A key that is equal for packed weights that share all their tensors."""
    return tuple(id(site.module._parameters.get(name)) for name in site.slot.names)
