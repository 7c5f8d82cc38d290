"""Fitting a plan to what servers load, for `portable` and `export_to`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel

from hf_quant_kernels.formats import PER_ROW, Layout

from ...checkpoint.meta_model import meta_model
from ...config import HfQuantConfig, matches
from ...config.recipe import Recipe
from ...nn.module import part_names
from ..roles import Role
from . import families, limits
from .fused import fused_sets, is_stack
from .outline import Outline
from .schemes import SERVED_GROUP_SIZES, is_whole, schemes_for

if TYPE_CHECKING:
    from ..layers import Plan


def fit_to_servers(plan: "Plan", config: HfQuantConfig) -> None:
    """Change what the settings left open. With `export_to`, raise if vLLM would not load it."""
    if not config.portable or not plan.layouts:
        return
    if config.export_to:
        _leave_unserved_layers_float(plan)
    for fused in dict.fromkeys(fused_sets(plan.sites).values()):
        _follow_float_partner(plan, fused, config)
        if config.target_bits is not None:
            _follow_fixed_partner(plan, fused, config)
        if config.export_to:
            _fit_groups(plan, [name for name in fused if name in plan.layouts], config)
    if config.export_to:
        _require_vllm(_outline(plan, config))


def export_notes(plan: "Plan", config: HfQuantConfig) -> list[str]:
    """What to warn of before quantizing."""
    if not config.portable or not plan.layouts:
        return []
    if config.export_to:
        return limits.caveats(_outline(plan, config))
    layouts = _all_layouts(plan)
    split = (
        fused
        for fused in dict.fromkeys(fused_sets(plan.sites).values())
        if _is_split([layouts.get(name) for name in fused], is_stack(plan.sites[fused[0]]))
    )
    found = (
        limits.Limit(server, fused[0], limits.split_reason(fused))
        for fused in split
        for server in limits.SERVERS
    )
    return [f"after an export, {sentence}" for sentence in limits.describe(found)]


def has_own_format(name: str, config: HfQuantConfig) -> bool:
    return "weights" in config.override_for(name)


def count_faults(layouts: Sequence[Layout], are_experts: bool) -> tuple[int, int]:
    """How badly these formats of fused layers would export, for `target_bits` to keep the best.

    The first count is of layers whose groups are cut short, or would be written as smaller ones.
    The second is of vLLM's objections. Of SGLang's, only those to the width of the codes could be
    met, which the caller sees to.
    """
    schemes = schemes_for(layouts, are_experts)
    uneven = sum(
        not is_whole(layout.columns, layout.format.group_size)
        or scheme.group_size not in (layout.format.group_size, layout.columns)
        for layout, scheme in zip(layouts, schemes, strict=True)
    )
    reasons = limits.server_reasons(schemes[0], layouts, are_experts)
    return uneven, sum(server == limits.VLLM for server, _ in reasons)


def _is_split(layouts: list[Layout | None], are_experts: bool) -> bool:
    packed = [each for each in layouts if each]
    return bool(packed) and (
        len(packed) < len(layouts) or len(set(schemes_for(packed, are_experts))) > 1
    )


def _leave_unserved_layers_float(plan: "Plan") -> None:
    """A head or an embedding is quantized only on request, so those are refused instead."""
    for name in [name for name in plan.layouts if plan.roles[name] is Role.LAYER]:
        if families.why_float(_transformers_model(plan), name, Role.LAYER):
            _leave_float(plan, name, "vLLM takes it only as floats")


def _follow_float_partner(plan: "Plan", fused: tuple[str, ...], config: HfQuantConfig) -> None:
    """If one must be float, so must the rest. A split that the user asked for is kept."""
    floats = [name for name in fused if name in plan.reasons]
    patterns = config.modules_to_not_convert
    if floats and not any(matches(pattern, name) for pattern in patterns for name in floats):
        for name in fused:
            if name in plan.layouts and not has_own_format(name, config):
                _leave_float(plan, name, "servers fuse it with a layer that stays float")


def _follow_fixed_partner(plan: "Plan", fused: tuple[str, ...], config: HfQuantConfig) -> None:
    planned = [name for name in fused if name in plan.layouts]
    if fixed := [name for name in planned if has_own_format(name, config)]:
        for name in set(planned).difference(fixed):
            _assign(plan, name, plan.recipes[fixed[0]])


def _fit_groups(plan: "Plan", names: list[str], config: HfQuantConfig) -> None:
    """Give weights whose group size is open the nearest one that divides their rows."""
    for name in names:
        recipe = plan.recipes[name]
        fmt = recipe.format
        if fmt.is_fixed or fmt.group_size == PER_ROW or _names_a_group_size(plan, name, config):
            continue
        fitting = (
            size
            for size in SERVED_GROUP_SIZES
            if size <= fmt.group_size
            and all(is_whole(plan.layouts[each].columns, size) for each in names)
        )
        _assign(plan, name, recipe._replace(format=replace(fmt, group_size=next(fitting, PER_ROW))))


def _names_a_group_size(plan: "Plan", name: str, config: HfQuantConfig) -> bool:
    given: Any = {"group_size": config.group_size} | config.override_for(name)
    if plan.roles[name] is not Role.LAYER:
        given = config.lm_head if plan.roles[name] is Role.OUTPUT_HEAD else config.embeddings
    return isinstance(given, dict) and given.get("group_size") is not None


def _assign(plan: "Plan", name: str, recipe: Recipe) -> None:
    site = plan.sites[name]
    layout = recipe.layout(site.matrix_shape, getattr(site.module, site.attribute).dtype)
    for each in plan.ties[name]:
        plan.recipes[each], plan.layouts[each] = recipe, layout


def _leave_float(plan: "Plan", name: str, reason: str) -> None:
    for each in plan.ties[name]:
        plan.layouts.pop(each, None)
        plan.recipes.pop(each, None)
        plan.reasons[each] = reason


def _transformers_model(plan: "Plan") -> PreTrainedModel:
    if not isinstance(plan.model, PreTrainedModel):
        raise ValueError(f"export_to needs a Transformers model, not {type(plan.model).__name__}.")
    return plan.model


def _all_layouts(plan: "Plan") -> dict[str, Layout]:
    """The planned layouts, and those of any weights that are packed already."""
    packed = {name: site.slot.layout for name, site in plan.sites.items() if site.is_packed}
    return plan.layouts | packed


def _outline(plan: "Plan", config: HfQuantConfig) -> Outline:
    model, layouts = _transformers_model(plan), _all_layouts(plan)
    # A weight that is packed already is tied through its parts.
    held = {name: name if name in plan.layouts else part_names(name)[0] for name in layouts}
    tied = {name for name in layouts if len(plan.ties[held[name]]) > 1}
    will_mix = config.target_bits is not None
    return Outline(meta_model(type(model), model.config), layouts, tied, will_mix)


def _require_vllm(outline: Outline) -> None:
    """SGLang's limits are known only in part, so it cannot stand in for vLLM."""
    found = [each for each in limits.find_limits(outline) if each.loader == limits.VLLM]
    if found:
        why = " ".join(limits.describe(found))
        raise ValueError(f"{why} To quantize all the same, use portable in place of export_to.")
