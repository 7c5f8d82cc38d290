"""Which weight gets which format, and why the others stay float."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from hf_quant_kernels.choose import choose
from hf_quant_kernels.formats import Layout, PackedWeight
from hf_quant_kernels.implementation import Request

from ..config import HfQuantConfig, matches
from ..config.recipe import Recipe, needs_data
from ..nn.sites import Site, add_slot, find_sites, install
from ..nn.ties import is_part, tie_groups, tie_packed_tensors
from .export.fitting import export_notes, fit_to_servers
from .roles import Role, find_roles

# The user is warned if more than this share of a model is in matrices that cannot be packed.
NOTABLE_SHARE = 0.2


@dataclass
class Plan:
    """What will be done to each of a model's weights. Every dict is keyed by the weight's name."""

    model: nn.Module
    sites: dict[str, Site]
    roles: dict[str, Role]
    ties: dict[str, list[str]]  # the names that share a weight's tensor, its own among them
    layouts: dict[str, Layout] = field(default_factory=dict)
    recipes: dict[str, Recipe] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # why a weight stays float

    @classmethod
    def empty(cls, model: nn.Module) -> "Plan":
        sites = find_sites(model)
        return cls(model, sites, find_roles(model, sites), tie_groups(model))

    @property
    def distinct_layouts(self) -> dict[str, Layout]:
        """The layouts, with tied weights counted once, under their first name."""
        return {name: each for name, each in self.layouts.items() if self.ties[name][0] == name}

    def needs_data(self, config: HfQuantConfig) -> bool:
        methods = {recipe.method for recipe in self.recipes.values()}
        return bool(methods) and needs_data(methods, config.target_bits)

    def with_options(self, options: Mapping[str, tuple[Recipe, Layout]]) -> "Plan":
        """A copy of this plan in which some weights have another recipe and layout."""
        recipes = {name: recipe for name, (recipe, _) in options.items()}
        layouts = {name: layout for name, (_, layout) in options.items()}
        return replace(self, recipes=self.recipes | recipes, layouts=self.layouts | layouts)

    def unstored_partners(self, stored_floats: Collection[str]) -> dict[str, Layout]:
        """The weights that a checkpoint gives only through a tie to a packed one.

        If one of them is stored as floats, the others are tied to that one instead.
        """
        partners: dict[str, Layout] = {}
        for name, layout in self.layouts.items():
            unlisted = [partner for partner in self.ties[name] if partner not in self.layouts]
            if not any(partner in stored_floats for partner in unlisted):
                partners |= dict.fromkeys(unlisted, layout)
        return partners

    def check_backend(self, backend: str, devices: Mapping[str, Iterable[torch.device]]) -> None:
        """Raise if a backend that was asked for by name cannot run some weight on its devices."""
        if backend == "auto":
            return
        requests = set()
        for name, layout in self.layouts.items():
            site = self.sites[name]
            op = "head" if self.roles[name] is Role.OUTPUT_HEAD else site.kind.op
            dtype = getattr(site.module, site.attribute).dtype
            requests |= {Request(op, device, dtype, 1, layout) for device in devices[name]}
        for request in requests:
            choose(request, backend)

    def convert_modules(self, backend: str) -> None:
        """Give each planned weight its slot. The float weights stay until they are replaced."""
        tie_packed_tensors(self.model, self.layouts)
        for name, layout in self.layouts.items():
            add_slot(self.sites[name], layout, backend, self.roles[name] is Role.OUTPUT_HEAD)

    def pack(self, backend: str, make_weight: Callable[[str], PackedWeight]) -> None:
        """Replace each planned weight by `make_weight(name)`, which tied weights call only once."""
        groups: dict[str, list[Site]] = {}
        for name in self.layouts:
            groups.setdefault(self.ties[name][0], []).append(self.sites[name])
        weights = [make_weight(sites[0].name) for sites in groups.values()]
        self.convert_modules(backend)
        for sites, weight in zip(groups.values(), weights, strict=True):
            install(sites, weight)


def make_plan(model: nn.Module, config: HfQuantConfig) -> Plan:
    """Plan the model's float weights. Those that are packed already are left out."""
    plan = Plan.empty(model)
    for name, site in plan.sites.items():
        if site.is_packed or name in plan.layouts or name in plan.reasons:
            continue
        group = plan.ties[name]
        decision = _decide(plan, group, config)
        if isinstance(decision, str):
            plan.reasons.update(dict.fromkeys(group, decision))
        else:
            plan.layouts.update(dict.fromkeys(group, layout_for(site, decision)))
            plan.recipes.update(dict.fromkeys(group, decision))
    fit_to_servers(plan, config)
    return plan


def layout_for(site: Site, recipe: Recipe) -> Layout:
    return recipe.layout(site.matrix_shape, getattr(site.module, site.attribute).dtype)


def _decide(plan: Plan, group: list[str], config: HfQuantConfig) -> Recipe | str:
    """The recipe for weights that share one tensor, or the reason why it stays float."""
    for name in group:
        if name not in plan.sites:
            return f"tied to {name}, which cannot be quantized"
        for pattern in config.modules_to_not_convert:
            if matches(pattern, name):
                return f"matches {pattern!r} in modules_to_not_convert"
    first, *others = (plan.sites[name] for name in group)
    if any(site.orientation != first.orientation for site in others):
        return "tied to a weight that is read transposed"
    recipe = _recipe(group, [plan.roles[name] for name in group], config)
    if isinstance(recipe, Recipe):
        layout = layout_for(first, recipe)
        if layout.nbytes >= 2 * math.prod(layout.shape):
            return "too small to gain from packing"
    return recipe


def _recipe(group: list[str], roles: list[Role], config: HfQuantConfig) -> Recipe | str:
    if set(roles) == {Role.LAYER}:
        recipes = {config.layer_recipe(name) for name in group}
        if len(recipes) > 1:
            raise ValueError(
                f"{' and '.join(group)} are tied, but overrides give them different formats."
            )
        return recipes.pop()
    embedding = config.role_recipe("embeddings") if Role.TOKEN_EMBEDDING in roles else None
    head = config.role_recipe("lm_head") if Role.OUTPUT_HEAD in roles else None
    if (
        embedding
        and head
        and embedding != head._replace(format=replace(head.format, activations=None))
    ):
        raise ValueError(
            f"{' and '.join(group)} are tied, so they share one format, but embeddings is "
            f"{config.embeddings!r} and lm_head is {config.lm_head!r}. Give only one of them."
        )
    if recipe := head or embedding:
        return recipe._replace(is_vocabulary=True, is_head=Role.OUTPUT_HEAD in roles)
    return next(role.value for role in roles if role is not Role.LAYER)


def warn_of_surprises(plan: Plan, config: HfQuantConfig) -> None:
    """Warn of settings that have no effect, and of a model that stays largely float."""
    parameters = dict(plan.model.named_parameters(remove_duplicate=False))
    layers = [name for name, role in plan.roles.items() if role is Role.LAYER]
    notes = [
        f"{pattern!r} in {setting} matches {what} in the model."
        for setting, names, what in (
            ("modules_to_not_convert", parameters, "nothing"),
            ("overrides", layers, "no quantizable layer"),
        )
        for pattern in getattr(config, setting)
        if not any(matches(pattern, name) for name in names)
    ]
    for setting, role in (("embeddings", Role.TOKEN_EMBEDDING), ("lm_head", Role.OUTPUT_HEAD)):
        names = [name for name in plan.sites if plan.roles[name] is role]
        if getattr(config, setting) and all(name in plan.reasons for name in names):
            why = f"{names[0]} stays float: {plan.reasons[names[0]]}" if names else None
            notes.append(
                f"{setting} is set, but "
                f"{why or 'the model has no such module that can be quantized'}."
            )
    unique = {name: each for name, each in parameters.items() if plan.ties[name][0] == name}
    unknown = {
        name: each.numel()
        for name, each in unique.items()
        if each.dim() > 1 and name not in plan.sites and not is_part(name)
    }
    share = sum(unknown.values()) / max(sum(each.numel() for each in unique.values()), 1)
    if not plan.layouts:
        notes.append(
            "nothing was quantized: the model has no eligible Linear, Conv1D or experts weight."
        )
    elif share > NOTABLE_SHARE:
        notes.append(
            f"{share:.0%} of the model's weights stay float because their modules are of a kind "
            f"that cannot be quantized; the largest is {max(unknown, key=unknown.__getitem__)}."
        )
    for note in notes + export_notes(plan, config):
        warnings.warn(f"hf_quant: {note}", stacklevel=3)
