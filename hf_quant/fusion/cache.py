"""Tier 1: the layers of Transformers' dynamic cache, changed in place to grow without copying.

Transformers concatenates a layer's whole cache for every token. A growing layer writes into spare
room, and has the same interface. Pickles and copies of it are Transformers' own layers.
"""

import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hf_quant_kernels.blocks import BufferKind, CacheSpan, KeyValueBuffer
from hf_quant_kernels.ops.block_checks import NotFusable, require
from hf_quant_kernels.ops.tracing import is_inference

from .. import host
from ..kv_cache import QuantizedCache
from ..kv_cache.layers import QuantizedLayer, QuantizedSlidingLayer

# A buffer has up to this many spare positions. So the cache is copied once for this many tokens,
# where concatenating copies it for each.
BLOCK_POSITIONS = 128
# A larger batch gets only the spare room of this many sequences. If its sequences are short, the
# room would otherwise take more memory than they do.
ROOMY_BATCH = 8


class GrowingLayer(DynamicLayer):
    """A dynamic layer whose contents are `span`, or else two tensors that other code assigned.

    A tensor that `keys` or `values` has given out never changes, as none of Transformers' does.
    """

    ordinary_class: ClassVar[type] = DynamicLayer
    span: CacheSpan | None = None
    _given_out = 0  # the end of the last positions that a caller may still hold

    def _get(self, name: str) -> Tensor | None:
        if self.span is None:
            return vars(self)[name]
        self._given_out = max(self._given_out, self.span.end)
        return getattr(self.span, name)

    def _set(self, name: str, tensor: Tensor | None) -> None:
        if self.span is not None:
            vars(self).update(keys=self.span.keys, values=self.span.values, span=None)
        vars(self)[name] = tensor

    keys = property(lambda self: self._get("keys"), lambda self, new: self._set("keys", new))
    values = property(lambda self: self._get("values"), lambda self, new: self._set("values", new))

    def reserve(self, kind: BufferKind, tokens: int) -> CacheSpan:
        """The span that `tokens` more positions attend to. `commit` it once they are written."""
        span = self.span
        if (
            span is None
            or span.buffer.kind != kind
            or not self._given_out <= span.end <= span.buffer.capacity - tokens
            # A window leaves most of a long prompt behind, and so may a crop.
            or span.buffer.capacity - tokens - (span.end - span.first) > 2 * BLOCK_POSITIONS
        ):
            span = self._moved(kind, tokens)
        return CacheSpan(span.buffer, self._first_visible(span), span.end + tokens)

    def commit(self, span: CacheSpan) -> None:
        assert self.span is not None
        if not self.is_initialized:
            self.lazy_initialization(span.keys, span.values)
            self.span = CacheSpan(span.buffer, 0, 0)
        self._advance(self.span, span.end)

    def _first_visible(self, span: CacheSpan) -> int:
        return span.first

    def _advance(self, span: CacheSpan, end: int) -> None:
        self.span = CacheSpan(span.buffer, span.first, end)

    def _moved(self, kind: BufferKind, tokens: int) -> CacheSpan:
        """Move the contents to a new buffer that has room for `tokens` more."""
        keys, values = (self.span.keys, self.span.values) if self.span else (self.keys, self.values)
        length = keys.shape[-2] if self.is_initialized and keys is not None and keys.numel() else 0
        if length:
            fits = _kind_of(keys, values) == kind and values.shape[-2] == length
            require(fits, "the cache holds tensors of another shape, dtype or device")
        capacity = _capacity(kind.batch, length + tokens)
        span = CacheSpan(KeyValueBuffer.empty(kind, capacity), 0, length)
        if length:
            span.keys.copy_(keys)
            span.values.copy_(values)
        vars(self).update(keys=None, values=None, span=span, _given_out=0)
        return span

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        # Autograd and tracing must see the concatenation.
        if torch.compiler.is_compiling() or not _can_append(key_states, value_states):
            return super().update(key_states, value_states, *args, **kwargs)
        tokens = key_states.shape[2]
        try:
            span = self.reserve(_kind_of(key_states, value_states), tokens)
        except NotFusable:
            return super().update(key_states, value_states, *args, **kwargs)
        # Without `data`, autograd would take the views that were given out earlier for changed.
        span.buffer.keys.data.narrow(2, span.end - tokens, tokens).copy_(key_states)
        span.buffer.values.data.narrow(2, span.end - tokens, tokens).copy_(value_states)
        self.commit(span)
        self._given_out = span.end
        return span.keys, span.values

    def get_seq_length(self) -> int:
        return self.span.end - self.span.first if self.span else super().get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        span = self.span
        if span and tokens_to_remove <= 0 and not self.is_sliding:
            self.span = span._replace(end=max(span.end + int(tokens_to_remove), span.first))
        else:
            super().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        old = self.span
        if old is None or torch.is_grad_enabled():
            return super().reorder_cache(beam_idx)
        # Beams are gathered straight into a buffer with room, which saves the next step a copy.
        kind, length = old.buffer.kind._replace(batch=len(beam_idx)), old.end - old.first
        new = CacheSpan(KeyValueBuffer.empty(kind, length + 1), 0, length)
        if old.buffer.keys.is_cpu:
            for target, beam in enumerate(beam_idx.tolist()):
                new.keys[target], new.values[target] = old.keys[beam], old.values[beam]
        else:  # reading the beams would wait for the device
            beams = beam_idx.to(kind.device)
            new.keys.copy_(old.keys.index_select(0, beams))
            new.values.copy_(old.values.index_select(0, beams))
        self.span, self._given_out = new, 0

    def make_ordinary(self) -> None:
        if self.span:
            vars(self).update(keys=self.span.keys, values=self.span.values)
        for name in _OWN_ATTRIBUTES:
            vars(self).pop(name, None)
        self.__class__ = self.ordinary_class

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {name: each for name, each in vars(self).items() if name not in _OWN_ATTRIBUTES}
        if self.span:  # clones, as a view would bring along the buffer's uninitialised room
            state.update(keys=self.span.keys.clone(), values=self.span.values.clone())
        return object.__new__, (self.ordinary_class,), state


class GrowingSlidingLayer(GrowingLayer, DynamicSlidingWindowLayer):
    """The span slides along the buffer, and moves to a new one when it reaches the end."""

    ordinary_class = DynamicSlidingWindowLayer
    get_seq_length = DynamicSlidingWindowLayer.get_seq_length

    def _first_visible(self, span: CacheSpan) -> int:
        return max(span.first, span.end - self.sliding_window + 1)

    def _advance(self, span: CacheSpan, end: int) -> None:
        self.cumulative_length += end - span.end
        grown = span._replace(end=end)
        # Assisted decoding keeps what has left the window, because it may crop back to it.
        self.span = grown if self.record_past else grown._replace(first=self._first_visible(grown))


def _growing_class(ordinary: Any) -> type[GrowingLayer]:
    """A growing subclass, in which `super()` in the ordinary class's methods reaches ours."""
    is_sliding = issubclass(ordinary, DynamicSlidingWindowLayer)
    bases = ordinary, GrowingSlidingLayer if is_sliding else GrowingLayer
    return type(f"Growing{ordinary.__name__}", bases, {"ordinary_class": ordinary})


# These layers keep a state of their own beside plain keys and values. No release has them all.
EXTENDED_LAYERS = [
    getattr(cache_utils, name)
    for name in (
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
        "DynamicCompressedLayer",
        "DynamicSlidingWindowCompressedLayer",
        "DynamicIndexedLayer",
    )
    if hasattr(cache_utils, name)
]
_OWN_ATTRIBUTES = ("span", "_given_out")
_GROWING: dict[type, Any] = {
    DynamicLayer: GrowingLayer,
    DynamicSlidingWindowLayer: GrowingSlidingLayer,
    **{each: _growing_class(each) for each in EXTENDED_LAYERS},
}
# The layers that fused layers can write into, for each class of cache.
_WRITABLE: dict[type, set[type]] = {
    DynamicCache: {GrowingLayer, GrowingSlidingLayer},
    QuantizedCache: {QuantizedLayer, QuantizedSlidingLayer},
}


def _capacity(batch: int, length: int) -> int:
    spare = max(BLOCK_POSITIONS * ROOMY_BATCH // batch, length // 8, 1)
    return min(length + spare, (length // BLOCK_POSITIONS + 1) * BLOCK_POSITIONS)


def _kind_of(keys: Tensor, values: Tensor) -> BufferKind:
    fits = keys.dim() == values.dim() == 4 and keys.shape[:3] == values.shape[:3]
    require(fits and keys.dtype is values.dtype, "keys and values differ in more than their size")
    batch, heads, _, size = keys.shape
    return BufferKind(batch, heads, size, values.shape[3], keys.dtype, keys.device)


def _can_append(keys: Tensor, values: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        and is_inference(keys, values)
        and keys.is_cpu
        and keys.dim() == 4
        and keys.numel() > 0
    )


def make_growing(cache: Any) -> None:
    """Change the layers that are of a known class. Any other layer or cache is left."""
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache) is not DynamicCache or cache.offloading:
        return
    if host.are_unpatched(
        DynamicCache.update, DynamicLayer.update, DynamicSlidingWindowLayer.update
    ):
        for layer in cache.layers:
            if type(layer) in _GROWING:
                layer.__class__ = _GROWING[type(layer)]
    else:  # a growing layer would skip the patch
        for layer in cache.layers:
            if isinstance(layer, GrowingLayer):
                layer.make_ordinary()


def growing_layers(cache: Any, indices: Sequence[int]) -> list[GrowingLayer | QuantizedLayer]:
    """The cache's layers of these numbers. Raises NotFusable if one of them cannot grow."""
    is_plain = type(cache) in (DynamicCache, QuantizedCache) and len(set(indices)) == len(indices)
    require(is_plain, "the cache is of an unknown kind")
    while cache.layer_class_to_replicate is DynamicLayer and len(cache.layers) <= max(indices):
        cache.layers.append(DynamicLayer())
    make_growing(cache)
    layers = [cache.layers[index] for index in indices if index < len(cache.layers)]
    is_growing = set(map(type, layers)) <= _WRITABLE[type(cache)]
    require(is_growing and len(layers) == len(indices), "the cache has layers of an unknown kind")
    is_patched = any(map(operator.contains, map(vars, [cache, *layers]), repeat("update")))
    is_patched |= type(cache) is QuantizedCache and not host.are_unpatched(QuantizedCache.update)
    require(not is_patched, "the cache's update has been replaced")
    return layers
