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


@PEFT_PATCHES.wraps("BaseTuner.merge_adapter")
def _merge(original: Callable[..., Any], tuner: BaseTuner, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(tuner, *args, **kwargs).arguments
    if given.get("merge", True):
        _make_float(tuner.model, _adapted_weights(tuner.model, given.get("adapter_names")))
    return original(tuner, *args, **kwargs)


@PEFT_PATCHES.wraps("BaseTuner._unload_and_optionally_merge")
@PEFT_PATCHES.wraps("MixedModel._unload_and_optionally_merge")
def _unload(original: Callable[..., Any], tuner: BaseTuner, *args: Any, **kwargs: Any) -> Any:
    model = _merge(original, tuner, *args, **kwargs)
    refresh_marks(model)
    return model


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


def _make_float(model: nn.Module, sites: list[Site]) -> None:
    if not sites:
        return
    check_restorable(model, sites)
    before = sum(site.slot.layout.nbytes for site in sites) / 2**20
    after = sum(site.slot.float_nbytes for site in sites) / 2**20
    warnings.warn(
        f"hf_quant: merging turns {len(sites)} quantized weights into float ones ({before:,.1f} "
        f"MiB into {after:,.1f} MiB), since rounding them again could erase what the adapter "
        "learned. To quantize them all the same, call hf_quant.quantize(model, config) after "
        "merge_and_unload(), and evaluate the result.",
        stacklevel=2,
    )
    dequantize_weights(model, sites)
