"""Merging adapters. A merged weight stays float, as rounding it would erase a small update."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn

from hf_quant.host.patches import PEFT_PATCHES
from hf_quant.nn.restore import check_restorable, dequantize_weights, refresh_marks
from hf_quant.nn.sites import Site, find_sites

from ._kept_weights import KeptWeights

KEPT = "hf_quant_kept_weights"  # A tuner has this attribute while adapters are merged.


@PEFT_PATCHES.wraps("BaseTuner.merge_adapter")
def _merge(original: Callable[..., Any], tuner: BaseTuner, *args: Any, **kwargs: Any) -> Any:
    sites = _weights_to_merge(original, tuner, *args, **kwargs)
    if not sites and KEPT not in vars(tuner):
        return original(tuner, *args, **kwargs)
    check_restorable(tuner.model, sites)
    kept = vars(tuner).setdefault(KEPT, KeptWeights(tuner.model))
    kept.forget_changed()
    kept.add(sites)
    try:
        _make_float(tuner.model, sites, "unmerge_adapter() gives the quantized ones back.")
        return original(tuner, *args, **kwargs)
    finally:
        kept.note_values()


@PEFT_PATCHES.wraps("BaseTuner.unmerge_adapter")
def _unmerge(original: Callable[..., None], tuner: BaseTuner) -> None:
    kept = vars(tuner).get(KEPT)
    if kept:
        kept.forget_changed()
    original(tuner)
    if kept:
        vars(tuner).pop(KEPT).put_back()


@PEFT_PATCHES.wraps("BaseTuner._unload_and_optionally_merge")
@PEFT_PATCHES.wraps("MixedModel._unload_and_optionally_merge")
def _unload(original: Callable[..., Any], tuner: BaseTuner, *args: Any, **kwargs: Any) -> Any:
    sites = _weights_to_merge(original, tuner, *args, **kwargs)
    advice = (
        "To quantize them all the same, call hf_quant.quantize(model, config) after "
        "merge_and_unload(), and evaluate the result."
    )
    if sites:
        check_restorable(tuner.model, sites)
    _make_float(tuner.model, sites, advice)
    vars(tuner).pop(KEPT, None)
    model = original(tuner, *args, **kwargs)
    refresh_marks(model)
    return model


def _weights_to_merge(
    original: Callable[..., Any], tuner: BaseTuner, *args: Any, **kwargs: Any
) -> list[Site]:
    """The packed weights that this call of one of PEFT's merging methods would change."""
    given = inspect.signature(original).bind(tuner, *args, **kwargs).arguments
    is_merge = given.get("merge", True)
    return _adapted_weights(tuner.model, given.get("adapter_names")) if is_merge else []


def _adapted_weights(model: nn.Module, adapter_names: list[str] | None) -> list[Site]:
    """The packed weights that these adapters, or else the active ones, would change."""
    adapted = set()
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            names = layer.active_adapters if adapter_names is None else adapter_names
            if layer._get_available_adapters().intersection(names):
                attribute = layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"
                adapted |= {(each, attribute) for each in layer.get_base_layer().modules()}
    sites = {(site.module, site.attribute): site for site in find_sites(model).values()}
    return [site for key, site in sites.items() if key in adapted and site.is_packed]


def _make_float(model: nn.Module, sites: list[Site], advice: str) -> None:
    if not sites:
        return
    before = sum(site.slot.layout.nbytes for site in sites) / 2**20
    after = sum(site.slot.float_nbytes for site in sites) / 2**20
    warnings.warn(
        f"hf_quant: merging turns {len(sites)} quantized weights into float ones ({before:,.1f} "
        f"MiB into {after:,.1f} MiB), since rounding them again could erase what the adapter "
        f"learned. {advice}",
        stacklevel=2,
    )
    dequantize_weights(model, sites)
