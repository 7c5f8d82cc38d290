"""What `report` says of the cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hf_quant_kernels.choose import choose
from hf_quant_kernels.formats.cache_codes import CACHE_BITS, CODE_BLOCK, BlockLayout
from hf_quant_kernels.implementation import BackendError, Request

from .. import host
from .cache import QuantizedCache
from .generating import cache_settings, require_generating_model
from .layers import QuantizedLayer
from .refusal import CacheRefusal


@dataclass(frozen=True)
class CacheEntry:
    """The cache that `generate` would make. The bytes are those of one token in all the layers."""

    format: str
    bytes_per_token: int = 0
    float_bytes_per_token: int = 0  # in the model's dtype
    backend: str | None = None  # what runs its attention; None if the model is refused
    reason: str | None = None  # why it is refused


def cache_entry(model: nn.Module) -> CacheEntry | None:
    """None unless the model has the `kv_cache` setting."""
    settings = cache_settings(model)
    if settings is None or (fmt := settings.cache_format) is None:
        return None
    _, outermost = next(host.submodels(model))
    try:
        require_generating_model(model, settings)
        cache = QuantizedCache(outermost.config, fmt)
    except CacheRefusal as refusal:
        return CacheEntry(fmt, reason=refusal.reason)
    named = getattr(getattr(outermost, "generation_config", None), "cache_implementation", None)
    if named not in (None, "hybrid"):  # `generate` ignores that one, which older checkpoints name
        return CacheEntry(fmt, reason=f"its generation config has cache_implementation={named!r}")
    config, dtype = outermost.config.get_text_config(decoder=True), outermost.dtype
    coded, floats, key_widths = 0, 0, _key_widths(outermost.get_decoder())
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, QuantizedLayer):
            heads, key_size, value_size = _head_shape(host.layer_config(config, index))
            heads = key_widths.get(index, heads * key_size) // key_size
            layout = BlockLayout(CACHE_BITS[fmt], key_size, value_size, dtype)
            coded += heads * layout.words * 4
            floats += heads * (key_size + value_size) * dtype.itemsize
    backend = _backend(host.execution_device(outermost), dtype, settings.backend)
    return CacheEntry(fmt, coded // CODE_BLOCK, floats, backend)


def _key_widths(decoder: nn.Module) -> dict[int, int]:
    """The width of each layer's `k_proj`. Sliding layers may have more heads than configs say."""
    attentions: list[Any] = [each for each in decoder.modules() if hasattr(each, "layer_idx")]
    return {
        each.layer_idx: each.k_proj.out_features
        for each in attentions
        if isinstance(getattr(each, "k_proj", None), nn.Linear)
    }


def _head_shape(config: Any) -> tuple[int, int, int]:
    """A layer's number of key heads, and the sizes of a key and of a value."""

    def first(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    heads = 1 if first("multi_query") else first("num_key_value_heads", "num_attention_heads")
    size = first("qk_head_dim", "head_dim") or config.hidden_size // config.num_attention_heads
    return heads, size, first("v_head_dim") or size


def _backend(device: torch.device, dtype: torch.dtype, backend: str) -> str:
    try:
        return choose(Request("coded_attention", device, dtype, 1), backend).implementation.name
    except BackendError:
        return "torch"  # which runs in place of a named backend that has no such kernel
