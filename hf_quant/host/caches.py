"""How Transformers makes a model's cache, and passes it around."""

import inspect
from typing import Any

# What the argument is called: in the newest release, in older ones, and in their Mamba models.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def makes_dynamic_cache(model: Any) -> bool:
    """False for a model that brings a cache of its own to `generate`."""
    return getattr(model, "_supports_default_dynamic_cache", lambda: True)()


def layer_config(config: Any, index: int) -> Any:
    """The config with one layer's own sizes, in a model whose layers differ."""
    layers = getattr(config, "per_layer_config", None)
    return config if layers is None else layers[index]


def takes_argument(model: Any, name: str) -> bool:
    return name in inspect.signature(type(model).forward).parameters


def cache_argument(model: Any) -> str:
    """What the model's `forward` calls its cache."""
    return next((name for name in CACHE_NAMES if takes_argument(model, name)), CACHE_NAMES[0])
