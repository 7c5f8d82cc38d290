"""Making `generate` follow the `kv_cache` setting, and keep a quantized cache to its end."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from transformers import DynamicCache

from .. import host
from ..config import HfQuantConfig
from .cache import QuantizedCache, model_name, require_servable
from .refusal import CacheRefusal

NO_DYNAMIC_CACHE = "it does not generate with Transformers' dynamic cache"
INPUTS_METHOD = "prepare_inputs_for_generation"


def cache_settings(model: nn.Module) -> HfQuantConfig | None:
    """The settings that ask for a quantized cache. They may be those of a quantized part."""
    for _, submodel in host.submodels(model):
        settings = getattr(host.quantizer_of(submodel), "quantization_config", None)
        if isinstance(settings, HfQuantConfig):
            return settings if settings.cache_format else None
    return None


def require_generating_model(model: nn.Module, settings: HfQuantConfig) -> None:
    """Refuse `kv_cache` before a model is quantized, and not at its first `generate` afterwards."""
    if not settings.cache_format:
        return
    outermost = next((each for _, each in host.submodels(model)), None)
    if outermost is None:
        raise CacheRefusal(type(model).__name__, "it holds no Transformers model")
    require_servable(outermost.config)
    if not host.makes_dynamic_cache(outermost):
        raise CacheRefusal(model_name(outermost.config), NO_DYNAMIC_CACHE)
    submodels = (each for _, each in host.submodels(model))
    if not any(host.takes_argument(each, host.cache_argument(each)) for each in submodels):
        raise CacheRefusal(model_name(outermost.config), "it takes no cache")
    if not any(map(host.uses_attention_interface, model.modules())):
        reason = "it does not use Transformers' attention interface"
        raise CacheRefusal(model_name(outermost.config), reason)


@host.CACHE_PATCHES.wraps("GenerationMixin._prepare_cache_for_generation")
def _prepare_cache(
    original: Callable[..., Any],
    model: Any,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_open = (
        _cache_name(model_kwargs) is None
        and generation_config.cache_implementation is None
        and generation_config.use_cache is not False
    )
    result = original(model, generation_config, model_kwargs, *args, **kwargs)
    name = _cache_name(model_kwargs)
    if is_open and (settings := cache_settings(model)):
        require_generating_model(model, settings)
        cache = QuantizedCache(model.config, settings.kv_cache or "", backend=settings.backend)
        if name is None or type(model_kwargs[name]) is not DynamicCache:
            raise CacheRefusal(model_name(model.config), NO_DYNAMIC_CACHE)
        cache.adopt(model_kwargs[name].layers)  # an assistant's are set to record their past
        model_kwargs[name] = cache
    if name is not None and isinstance(model_kwargs[name], QuantizedCache):
        if generation_config.output_attentions:  # a later refusal would leave the cache part filled
            reason = "output_attentions asks for attention weights"
            raise CacheRefusal(model_name(model.config), reason)
        owner = next(cls for cls in type(model).__mro__ if INPUTS_METHOD in vars(cls))
        if owner.__module__.startswith(("transformers.models.", "transformers_modules.")):
            _inputs_patch(owner).apply()
    return result


@host.CACHE_PATCHES.wraps("GenerationMixin._update_model_kwargs_for_generation")
def _require_same_kind_of_cache(
    original: Callable[..., Any],
    model: Any,
    outputs: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Raise if a forward pass has swapped the cache. This runs before its token is picked."""
    name = _cache_name(model_kwargs)
    if name and isinstance(model_kwargs[name], QuantizedCache):
        used = getattr(outputs, name, None)
        if used is not None and not isinstance(used, QuantizedCache):
            reason = f"a {type(used).__name__} has taken its place, as happens with prefix tuning"
            raise CacheRefusal(model_name(model.config), reason)
    return original(model, outputs, model_kwargs, *args, **kwargs)


@host.CACHE_PATCHES.wraps("ContinuousMixin.init_continuous_batching")
def _warn_of_float_cache(
    original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    if settings := cache_settings(model):
        warnings.warn(
            f"hf_quant: kv_cache={settings.kv_cache!r} has no effect under continuous batching, "
            "which keeps a float cache of its own.",
            stacklevel=3,
        )
    return original(model, *args, **kwargs)


def _cache_name(arguments: Mapping[str, Any]) -> str | None:
    return next((name for name in host.CACHE_NAMES if arguments.get(name) is not None), None)


@functools.cache
def _inputs_patch(cls: type) -> host.PatchSet:
    patch = host.INPUTS_PATCH.for_class(cls)
    patch.wraps(f"{cls.__name__}.{INPUTS_METHOD}")(_prepare_inputs)
    return patch


def _prepare_inputs(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Replace a quantized cache that the model drops, as Phi-3 does where its RoPE changes."""
    inputs = original(model, *args, **kwargs)
    name = _cache_name(kwargs)
    if name and isinstance(old := kwargs[name], QuantizedCache) and _cache_name(inputs) is None:
        inputs[name] = QuantizedCache(old.model_config, old.format, backend=old.backend)
    return inputs
