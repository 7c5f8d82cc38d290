"""Transformers' static cache, as fused layers read it. Dynamo can trace all but `is_unpatched`."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from hf_quant_kernels.blocks import StaticSpan

from .. import host


def is_static(cache: Any) -> bool:
    return type(cache) is StaticCache and not cache.offloading


def is_unpatched(cache: Any) -> bool:
    """Whether skipping the cache's `update` skips only Transformers' own code."""
    classes = StaticCache, StaticLayer, StaticSlidingWindowLayer
    is_replaced = any("update" in vars(each) for each in (cache, *cache.layers))
    return not is_replaced and host.are_unpatched(*(each.update for each in classes))


def writable_layers(cache: Any, indices: Sequence[int], tokens: int) -> list[Any] | None:
    """The cache's layers of these numbers, or None unless each takes the tokens in its next slots.

    A layer has no tensors before its first call, and a full window moves all its contents.
    """
    if len(set(indices)) < len(indices) or max(indices) >= len(cache.layers):
        return None
    layers = [cache.layers[index] for index in indices]
    for layer in layers:
        if type(layer) is StaticSlidingWindowLayer:
            if layer.cumulative_length_int + tokens > layer.max_cache_len:
                return None
        elif type(layer) is not StaticLayer:
            return None
        if not layer.is_initialized or not isinstance(layer.cumulative_length, torch.Tensor):
            return None
    return layers


def span_of(layer: Any) -> StaticSpan:
    return StaticSpan(layer.keys, layer.values, layer.cumulative_length)


def count_on_host(layers: Sequence[Any], tokens: int) -> None:
    """A window's layer has its length as a Python number too."""
    for layer in layers:
        if layer.is_sliding:
            layer.cumulative_length_int += tokens


def count_on_device(spans: Sequence[StaticSpan], tokens: int) -> None:
    torch._foreach_add_([span.position for span in spans], tokens)  # one launch for all layers
