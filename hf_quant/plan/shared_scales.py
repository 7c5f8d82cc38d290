"""Under `portable`, NVFP4 layers that a server fuses share one matrix scale, as it needs."""

import warnings
from collections.abc import Callable, Container

import torch
from torch import Tensor

from ..config import HfQuantConfig
from ..methods import require_finite
from .export.fused import fused_sets, is_stack
from .layers import Plan


def sets_with_one_scale(plan: Plan, config: HfQuantConfig) -> list[tuple[str, ...]]:
    """A stack is not among them, since each expert's gate and up projection are one matrix."""

    def is_nvfp4(name: str) -> bool:
        site = plan.sites[name]
        layout = site.slot.layout if site.is_packed else plan.layouts.get(name)
        return layout is not None and layout.format.is_nvfp4 and not is_stack(site)

    sets = dict.fromkeys(fused_sets(plan.sites).values()) if config.portable else ()
    return [
        fused
        for fused in sets
        if len(fused) > 1
        and all(map(is_nvfp4, fused))
        and not plan.layouts.keys().isdisjoint(fused)
    ]


def share_scales(
    plan: Plan, config: HfQuantConfig, readable: Container[str], read: Callable[[str], Tensor]
) -> None:
    """Put each set's largest magnitude into its recipes. `read` gives a `readable` float weight."""

    def peak_of(name: str) -> float:
        site = plan.sites[name]
        weight = read(name).detach().to(getattr(site.module, site.attribute).dtype)
        require_finite(name, weight)
        return torch.stack(weight.aminmax()).abs().max().item()

    unknown = []
    for fused in sets_with_one_scale(plan, config):
        if absent := [name for name in fused if name not in plan.layouts or name not in readable]:
            unknown += absent
            continue
        peak = max(map(peak_of, fused))
        plan.recipes.update({name: plan.recipes[name]._replace(peak=peak) for name in fused})
    if unknown:
        _report_unshared(plan, unknown[0], config)


def _report_unshared(plan: Plan, name: str, config: HfQuantConfig) -> None:
    cause = "is in no file. Load the float model, and call hf_quant.quantize"
    if plan.sites[name].is_packed:
        cause = "is packed already. Pass requantize=True"
    message = (
        f"an export needs one NVFP4 scale for the layers that servers fuse, but {name} {cause}."
    )
    if config.export_to:
        raise ValueError(f"Cannot quantize for {config.export_to}: {message}")
    warnings.warn(f"hf_quant: {message}", stacklevel=3)
