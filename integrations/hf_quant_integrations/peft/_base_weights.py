"""Adapters that carry some of the base model's weights, and methods that write to them.

Such a weight becomes float. PEFT and Transformers would otherwise drop the adapter's copy as an
unexpected key, and rounding it could erase what was trained.
"""

from collections.abc import Callable, Collection
from typing import Any

from peft import LoraConfig
from peft.tuners.lora.loraga import get_target_modules
from peft.tuners.tuners_utils import BaseTuner
from torch import nn
from transformers.modeling_utils import load_state_dict

from hf_quant import host
from hf_quant.host.patches import PEFT_PATCHES
from hf_quant.nn.restore import dequantize_with_partners, warn_of_growth, with_partners
from hf_quant.nn.sites import Site, packed_sites

SAVED_PREFIX = "base_model.model."
# These values of `init_lora_weights` take the adapter's first values out of the weight.
REWRITING_STARTS = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


@PEFT_PATCHES.wraps("_find_mismatched_keys")
def _load_through_peft(
    original: Callable[..., Any],
    model: nn.Module,
    peft_model_state_dict: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """PEFT calls this once the adapter's keys are the model's, just before it loads them."""
    _make_room(model, peft_model_state_dict)
    return original(model, peft_model_state_dict, *args, **kwargs)


@PEFT_PATCHES.replaces("PreTrainedModel._load_pretrained_model")
def _load_through_transformers(original: Callable[..., Any]) -> Any:
    def load(
        model: nn.Module, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # The mark is set by `load_adapter`, and never while a model's own weights are read.
        if host.saves_only_adapter(model) and packed_sites(model):  # type: ignore[arg-type]
            files = (load_state_dict(each, map_location="meta") for each in checkpoint_files or ())
            keys = [key for state in (state_dict or {}, *files) for key in state]
            _make_room(model, {key.removeprefix(SAVED_PREFIX) for key in keys})
        return original(model, state_dict, checkpoint_files, *args, **kwargs)

    return staticmethod(load)


def _make_room(model: nn.Module, keys: Collection[str]) -> None:
    sites = [site for site in packed_sites(model) if host.state_key(site.name) in keys]
    _warn("an adapter that holds its own copy", _make_float(model, sites))


@PEFT_PATCHES.wraps("BaseTuner.inject_adapter")
def _inject(
    original: Callable[..., None],
    tuner: BaseTuner,
    model: nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Give one warning for all the layers that the method makes float."""
    packed = packed_sites(model)
    original(tuner, model, adapter_name, *args, **kwargs)
    method = type(tuner.peft_config[adapter_name]).__name__
    changed = [site for site in packed if not site.is_packed]
    _warn(f"this {method}, which needs float layers,", changed)


@PEFT_PATCHES.wraps("GloraModel._create_and_replace")
@PEFT_PATCHES.wraps("LNTuningModel._create_and_replace")
@PEFT_PATCHES.wraps("PacaModel._create_and_replace")
def _adapt_float_layer(
    original: Callable[..., None],
    tuner: BaseTuner,
    config: Any,
    adapter_name: str,
    target: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    make_layer_float(tuner.model, target)
    original(tuner, config, adapter_name, target, *args, **kwargs)


@PEFT_PATCHES.wraps("estimate_gradients")
def _estimate_gradients(
    original: Callable[..., None],
    model: nn.Module,
    lora_config: LoraConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    targeted = {module for _, module in get_target_modules(model, lora_config)}
    sites = [site for site in packed_sites(model) if site.module in targeted]
    _warn("LoRA-GA, which needs float layers,", _make_float(model, sites))
    original(model, lora_config, *args, **kwargs)


def rewrites_weight(config: LoraConfig) -> bool:
    """Whether this LoRA changes the weight of a Linear as it starts."""
    start = str(config.init_lora_weights).lower()
    return start.startswith(REWRITING_STARTS) or bool(config.kasa_config)


def make_layer_float(model: nn.Module, layer: nn.Module) -> None:
    targeted = set(layer.modules())
    _make_float(model, [site for site in packed_sites(model) if site.module in targeted])


def _make_float(model: nn.Module, sites: list[Site]) -> list[Site]:
    """Returns these weights and those that are tied to them."""
    if sites := with_partners(model, sites):
        dequantize_with_partners(model, sites, requires_grad=False)
    return sites


def _warn(cause: str, sites: list[Site]) -> None:
    if sites:
        warn_of_growth(cause, sites, "The other layers stay packed.")
