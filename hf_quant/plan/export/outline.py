"""`Outline`: how a model's weights will be written, or why they cannot be."""

from collections.abc import Collection, Mapping
from typing import NoReturn

from torch import nn
from transformers import PreTrainedModel

from hf_quant_kernels.formats import PER_ROW, Layout

from ... import host
from ...nn.families import PackedLlama4Experts
from ...nn.sites import Site, find_sites
from ..roles import Role, find_roles
from .families import EXPERTS_ONE_BY_ONE
from .fused import fused_sets, is_stack
from .schemes import FLOAT_STORAGE, Scheme, is_whole, schemes_for

PORTABLE = "Quantize it with portable=True"
FLOAT_EXPERTS = "Leave them float with modules_to_not_convert=['experts']"


class Outline:
    """Making one raises `ValueError` for a weight that the format cannot hold exactly.

    Attributes:
        schemes: The scheme of each packed weight.
        stacks: The names of the stacks of experts, packed or not.
        fused: The sets of weights that servers fuse, where at least one is packed.
        layers: The packed weights that are Linears to a server: all but heads and embeddings.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        layouts: Mapping[str, Layout],
        tied: Collection[str],
        will_mix: bool = False,
    ) -> None:
        """`model` is a meta model, and `tied` names the weights that serve several modules.

        With `will_mix`, the layouts stand in for those that `target_bits` is yet to choose.
        """
        self.model, self.layouts, self._will_mix = model, layouts, will_mix
        self.sites, self.mapping = find_sites(model), host.KeyMapping(model, for_servers=True)
        self.stacks = [name for name, site in self.sites.items() if is_stack(site)]
        sets = fused_sets(self.sites)
        self.fused = list(dict.fromkeys(sets[name] for name in layouts))
        for name, layout in layouts.items():
            if name in tied:
                why = "it is tied to another weight, and loaders tie only floats"
                refuse(name, why, "Quantize without embeddings= and lm_head=")
            _check_format(name, layout)
            self._check_place(self.sites[name])
        self.schemes = self._schemes()
        self.roles = find_roles(model, self.sites)
        self.layers = {
            name
            for name in layouts
            if self.roles[name] is not Role.OUTPUT_HEAD
            and not isinstance(self.sites[name].module, nn.Embedding)
        }

    @property
    def is_uniform(self) -> bool:
        """Whether the layers have one scheme, so that the config need not name them."""
        return not self._will_mix and len({self.schemes[name] for name in self.layers}) == 1

    def is_merged_by_transformers(self, stack: str) -> bool:
        """Whether the family's checkpoints hold single experts, which Transformers stacks."""
        key = self.mapping.usual_name(stack)
        others = (each for each in self.stacks if each != stack)
        return "*" in key and not any(self.mapping.usual_name(each) == key for each in others)

    def is_rebuilt_by_transformers(self, stack: str) -> bool:
        """Whether Transformers makes Linears of these experts for this format, float or not."""
        return self.sites[stack].kind is PackedLlama4Experts

    def is_split_for_servers(self, stack: str) -> bool:
        """Whether the family keeps stacks, and only servers read its experts one by one."""
        return type(self.sites[stack].module).__name__ in EXPERTS_ONE_BY_ONE

    def _check_place(self, site: Site) -> None:
        name = site.name
        if is_stack(site):
            if not (
                self.is_split_for_servers(name)
                or self.is_rebuilt_by_transformers(name)
                or self.is_merged_by_transformers(name)
            ):
                refuse(name, "loaders read this family's experts only as floats", FLOAT_EXPERTS)
            return
        if not isinstance(site.module, nn.Linear | nn.Embedding):
            refuse(name, f"it is a {type(site.module).__name__}, not a Linear", leave_float(name))
        key = self.mapping.usual_name(name)
        # Loaders rename our tensors, but cannot split, join or reorder them.
        is_renamed = self.mapping.own_name(f"{key}_scale") == f"{name}_scale"
        if self.mapping.is_converted(key) or not is_renamed:
            refuse(name, f"loaders make it from {key}, and only of floats", leave_float(name))

    def _schemes(self) -> dict[str, Scheme]:
        sizes = {layout.format.group_size for layout in self.layouts.values()}
        schemes: dict[str, Scheme] = {}
        for fused in self.fused:
            packed = {name: self.layouts[name] for name in fused if name in self.layouts}
            are_experts = is_stack(self.sites[fused[0]])
            found = schemes_for([*packed.values()], are_experts, sizes)
            schemes.update(zip(packed, found, strict=True))
            for name, layout in packed.items():
                _check_groups(name, layout, schemes[name])
            if are_experts and len({schemes.get(name) for name in fused}) > 1:
                why = f"it differs from {fused[-1]}, and loaders read a block's experts alike"
                refuse(fused[0], why, "Give them one format, as with overrides={'experts': 'int4'}")
        return schemes


def _check_format(name: str, layout: Layout) -> None:
    fmt = layout.format
    if fmt.element.is_float and fmt.weights not in FLOAT_STORAGE:
        advice = f"{PORTABLE} and an integer format or one of {', '.join(FLOAT_STORAGE)}"
        refuse(name, f"the format has no {fmt.weights}", advice)
    if fmt.activations not in (None, "int8"):
        refuse(name, f"it is {fmt}, and those activations are only emulated", "Leave them out")
    if fmt.is_compact and not fmt.column_scale:
        refuse(name, "its scales are compact", f"{PORTABLE} and without compact_scales")
    if fmt.column_scale:
        refuse(name, "it has a column scale", PORTABLE)
    if fmt.element.is_float and not fmt.is_fixed and fmt.group_size != PER_ROW:
        refuse(name, f"it is {fmt}, and servers take one scale a row", "Give it group_size=-1")


def _check_groups(name: str, layout: Layout, scheme: Scheme) -> None:
    if not is_whole(layout.columns, scheme.group_size):
        why = f"its {layout.columns} inputs are not whole groups of {scheme.group_size}"
        whole_rows = "Give it group_size=-1 with overrides"
        refuse(name, why, leave_float(name) if layout.format.is_fixed else whole_rows)


def refuse_unshared_scales(name: str) -> NoReturn:
    why = "servers need one NVFP4 scale for all the rows that they fuse, and these have several"
    refuse(name, why, PORTABLE)


def leave_float(name: str) -> str:
    return f"Leave it float with modules_to_not_convert=[{name.split('.')[-2]!r}]"


def refuse(name: str, why: str, advice: str) -> NoReturn:
    raise ValueError(
        f"Cannot export {name} to compressed-tensors: {why}. {advice}, or export to 'float'. "
        "To quantize a model that is already quantized, add requantize=True."
    )
