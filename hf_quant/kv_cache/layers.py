"""The layers of the quantized cache. Each has the interface of the layer that it replaces."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from hf_quant_kernels.blocks import BufferKind, CacheSpan
from hf_quant_kernels.formats.cache_codes import CACHE_BITS, CODE_BLOCK, SIZE_MULTIPLE
from hf_quant_kernels.ops.block_checks import is_plain_float
from hf_quant_kernels.ops.tracing import is_recording

from . import remnants, storage
from .handles import CacheHandle
from .refusal import CacheRefusal

# At least this many of the newest positions stay float, because they draw the most attention.
RECENT_POSITIONS = {"int8": 0, "int4": 32}


class QuantizedLayer(DynamicLayer):
    """Made by `quantize_layer`. `keys` and `values` are handles, and `decoded` gives numbers."""

    format: str
    backend: str
    model_name: str
    span: CacheSpan | None = None
    cumulative_length = 0
    _remnants: tuple[remnants.Remnant, ...] = ()

    def _handle(self, span: CacheSpan | None, is_keys: bool) -> Any:
        return span and CacheHandle(span, is_keys, self.backend, self.model_name)

    def _assign(self, tensor: Tensor | None) -> None:
        if self.span is not None or (tensor is not None and tensor.numel()):
            raise CacheRefusal(self.model_name, "its cached keys or values were assigned to")

    keys = property(lambda self: self._handle(self.span, True), _assign)
    values = property(lambda self: self._handle(self.span, False), _assign)

    def decoded(self) -> tuple[Tensor, Tensor]:
        """A float copy of the keys and of the values."""
        if self.span is None:
            raise ValueError("The layer holds nothing yet.")
        return storage.decoded(self.span)

    @property
    def nbytes(self) -> int:
        """The memory of its keys and values, with their spare room."""
        if self.span is None:
            return 0
        holders: list[Any] = [self.span.buffer, *self._remnants]
        floats = sum(each.keys.nbytes + each.values.nbytes for each in holders)
        return floats + storage.codes_of(self.span).blocks.nbytes

    def reserve(self, kind: BufferKind, tokens: int) -> CacheSpan:
        """The span that `tokens` more positions attend to. `commit` it once they are written."""
        if self.span is None:
            self._start(kind)
        assert self.span is not None
        if self.span.buffer.kind != kind:
            raise ValueError(
                f"The cache holds {self.span.buffer.kind}, so it cannot take {kind}. Use a new "
                "cache for another model, batch size, dtype or device."
            )
        self._encode_old(tokens)
        grown = self.span._replace(end=self.span.end + tokens)
        return storage.newest(grown, self.get_mask_sizes(tokens)[0])

    def commit(self, span: CacheSpan) -> None:
        assert self.span is not None
        tokens = span.end - self.span.end
        self.cumulative_length += tokens
        self.span = self.span._replace(end=span.end)
        if not getattr(self, "record_past", False):
            self._drop_passed()
        # A few tokens wait for the next call, as assisted decoding may yet crop them.
        if tokens > CODE_BLOCK:
            self._encode_old(0)

    def _start(self, kind: BufferKind) -> None:
        if kind.key_size % SIZE_MULTIPLE or kind.value_size % SIZE_MULTIPLE:
            sizes = f"{kind.key_size} and {kind.value_size}"
            reason = f"its keys and values have sizes {sizes}, not multiples of {SIZE_MULTIPLE}"
            raise CacheRefusal(self.model_name, reason)
        span = storage.empty_span(kind, CACHE_BITS[self.format])
        self.lazy_initialization(span.keys, span.values)
        self.span = span

    def _encode_old(self, room: int) -> None:
        assert self.span is not None
        span = storage.with_old_encoded(self.span, RECENT_POSITIONS[self.format])
        self.span = storage.with_room(span, room)

    def _drop_passed(self) -> None:
        """Forget the positions that no later token can see."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if reason := _why_not_storable(key_states, value_states):
            raise CacheRefusal(self.model_name, reason)
        batch, heads, tokens, size = key_states.shape
        dtype, device = key_states.dtype, key_states.device
        kind = BufferKind(batch, heads, size, value_states.shape[3], dtype, device)
        span = self.reserve(kind, tokens)
        span.buffer.keys.narrow(2, span.end - tokens, tokens).copy_(key_states)
        span.buffer.values.narrow(2, span.end - tokens, tokens).copy_(value_states)
        self.commit(span)
        return self._handle(span, True), self._handle(span, False)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def crop(self, tokens_to_remove: int) -> None:
        count = -int(tokens_to_remove)
        if count < 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {-count}.")
        if self.span is not None:
            cuts_codes = count > self.span.end - self.span.first
            self.span = storage.without_newest(self.span, count)
            self.cumulative_length = end = max(self.cumulative_length - count, 0)
            self._remnants = remnants.before(self._remnants, end)
            if cuts_codes and self.span.end:
                self._remnants = remnants.restore(self.span, end, self._remnants)
            self._drop_passed()

    def reset(self) -> None:
        self.span, self.cumulative_length, self.is_initialized = None, 0, False
        self._remnants = ()

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self._keep_rows(lambda rows: beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._keep_rows(lambda rows: rows.repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._keep_rows(lambda rows: rows[indices])

    def _keep_rows(self, pick: Any) -> None:
        if self.span is not None:
            kind = self.span.buffer.kind
            rows = pick(torch.arange(kind.batch, device=kind.device))
            self.span = storage.with_rows(self.span, rows)
            self._remnants = tuple(each.with_rows(rows) for each in self._remnants)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if (span := self.span) is not None:  # clones, as a view would bring along the spare room
            coded = storage.codes_of(span)
            blocks, first = storage.held_blocks(coded).clone(), coded.first % CODE_BLOCK
            state["span"] = blocks, first, span.keys.clone(), span.values.clone(), coded.layout.bits
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        contents = state.get("span")
        vars(self).update(state, span=contents and storage.span_of(*contents))


class QuantizedSlidingLayer(QuantizedLayer, DynamicSlidingWindowLayer):
    def _drop_passed(self) -> None:
        assert self.span is not None
        self.span = storage.newest(self.span, self.sliding_window - 1)

    def crop(self, tokens_to_remove: int) -> None:
        held = 0 if self.span is None else self.span.length
        needed = min(self.cumulative_length + tokens_to_remove, self.sliding_window - 1)
        if tokens_to_remove < 0 and held + tokens_to_remove < needed:
            raise RuntimeError(
                "The sliding window has dropped the positions that this crop goes back to. Call "
                "`activate_past_recording` on the cache before adding the tokens to crop."
            )
        super().crop(tokens_to_remove)


class _BesideState(QuantizedLayer):
    """For a layer that also has a state-space model's state, which Transformers' code keeps."""

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)  # type: ignore[arg-type]
        super().crop(tokens_to_remove)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)  # type: ignore[arg-type]
        super().reset()

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)  # type: ignore[arg-type]
        super().reorder_cache(beam_idx)


class QuantizedHybridLayer(_BesideState, LinearAttentionAndFullAttentionLayer):  # type: ignore[misc]
    pass


class QuantizedHybridSlidingLayer(  # type: ignore[misc]
    _BesideState, QuantizedSlidingLayer, LinearAttentionAndSlidingWindowAttentionLayer
):
    pass


QUANTIZED_CLASSES: dict[type, type[QuantizedLayer]] = {
    DynamicLayer: QuantizedLayer,
    DynamicSlidingWindowLayer: QuantizedSlidingLayer,
    LinearAttentionAndFullAttentionLayer: QuantizedHybridLayer,
    LinearAttentionAndSlidingWindowAttentionLayer: QuantizedHybridSlidingLayer,
}


def quantize_layer(layer: Any, format: str, backend: str, model_name: str) -> None:
    """Change an empty layer in place, if it is of a class that holds keys and values."""
    if type(layer) in QUANTIZED_CLASSES:
        del layer.keys, layer.values
        layer.__class__ = QUANTIZED_CLASSES[type(layer)]
        vars(layer).update(format=format, backend=backend, model_name=model_name)


def _why_not_storable(keys: Tensor, values: Tensor) -> str | None:
    if torch.compiler.is_compiling() or is_recording():
        return "it is being compiled, exported or traced"
    if torch.is_grad_enabled() and (keys.requires_grad or values.requires_grad):
        return "codes have no gradient, so call it under torch.no_grad()"
    if not (is_plain_float(keys, keys.device) and is_plain_float(values, keys.device)):
        return "its keys and values are not plain float32, bfloat16 or float16 tensors"
    if keys.dim() != 4 or keys.shape[:3] != values.shape[:-1] or not keys.numel() * values.numel():
        return f"it caches tensors of shapes {tuple(keys.shape)} and {tuple(values.shape)}"
    return None
