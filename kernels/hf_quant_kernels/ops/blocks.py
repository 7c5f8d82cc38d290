"""Preparing fused blocks for inference: an MLP, an MoE block, or a stack of decoder layers.

A prepared block may hold the addresses of its tensors. Its owner must prepare it again once one of
them is replaced or moved, or `choose.state` changes. It has no gradient and cannot be traced.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..blocks import BufferKind, CacheSpan, DecoderLayer, Mlp, Moe, Positions, StaticSpan
from ..choose import Found, choose, find, find_kernel, is_outranked, size_class
from ..formats import PackedWeight
from ..formats.table import MX_FAMILIES
from ..implementation import BackendError, Kernel, Request
from ..reference.blocks import STEPS, decoder_layers
from ..torch_backend import TorchImplementation
from .block_checks import (
    NotFusable,
    check_feed_forward,
    check_input,
    check_layer,
    check_memory,
    is_plain_float,
    is_readable_mask,
    require,
    weights_of,
)


def find_fused(op: str, device: torch.device, dtype: torch.dtype, rows: int, backend: str) -> Found:
    """The kernel for a fused operation. The reference does not count: it is no faster than a
    model's own code."""
    try:
        found = find(op, device, dtype, rows, None, backend)
    except BackendError:
        raise NotFusable(f"backend={backend!r} cannot run {op} in {dtype} on {device}") from None
    if isinstance(found.implementation, TorchImplementation):
        raise NotFusable(
            f"only PyTorch can run {op} in {dtype} on {device} with backend={backend!r}"
        )
    return found


def _find_for_block(op: str, block: Any, x: Tensor, backend: str) -> Found:
    """A fused kernel never takes a product away from the backend that would run it alone."""
    tokens = x.shape[:-1].numel()
    rows = size_class(tokens)
    found = find_fused(op, x.device, x.dtype, rows, backend)
    check_memory(block, x.device)
    for layout in {each.layout for each in weights_of(block) if isinstance(each, PackedWeight)}:
        require(layout.format.activations not in MX_FAMILIES, "MX activations are emulated")
        product = "experts" if layout.experts else "linear"
        results = size_class(tokens * _most_experts_per_token(block)) if layout.experts else rows
        request = Request(product, x.device, x.dtype, results, layout)
        chosen = choose(request, backend).implementation
        require(chosen is found.implementation, f"the {chosen.name!r} backend runs its products")
        require(chosen.may_fuse(request), "its products are faster alone for so many tokens")
    return found


def _most_experts_per_token(block: Mlp | Moe | Sequence[DecoderLayer]) -> int:
    mlps = [block] if isinstance(block, Mlp | Moe) else [layer.mlp for layer in block]
    return max(mlp.router.top_k for mlp in mlps if isinstance(mlp, Moe))


def _takes_a_step_elsewhere(found: Found, backend: str) -> bool:
    device, dtype, rows = found.request.device, found.request.dtype, found.request.rows
    requests = (Request(step, device, dtype, rows) for step in STEPS)
    return any(is_outranked(found.implementation, request, backend) for request in requests)


class FusedFeedForward:
    """An MLP or MoE block, for inputs with the dtype, device, width and size class of `example`."""

    def __init__(self, block: Mlp | Moe, example: Tensor, backend: str) -> None:
        check_feed_forward(block, example.shape[-1])
        op = "moe_block" if isinstance(block, Moe) else "gated_mlp"
        found = _find_for_block(op, block, example, backend)
        self.backend = found.implementation.name
        self._input = example.shape[-1], example.dtype, example.device
        self._run = found.implementation.capture(found.request, block)

    def __call__(self, x: Tensor) -> Tensor:
        check_input(x, *self._input)
        return self._run(x.reshape(-1, x.shape[-1]).contiguous(), x.dtype).view(x.shape)


class FusedLayers:
    """Decoder layers, for inputs with the dtype, device, width and size class of `example`."""

    def __init__(self, layers: Sequence[DecoderLayer], example: Tensor, backend: str) -> None:
        for layer in layers:
            check_layer(layer, example.shape[-1])
        found = _find_for_block("decoder_layers", layers, example, backend)
        self.layers, self.backend = layers, found.implementation.name
        self._width, self._dtype, self._device = example.shape[-1], example.dtype, example.device
        self._kinds: dict[int, list[BufferKind]] = {}
        self._smallest_head = min(layer.heads.size for layer in layers)
        has_experts = any(isinstance(layer.mlp, Moe) for layer in layers)
        if has_experts and "moe_block" in (found.implementation.operations or ()):
            # Finding this kernel compares it with the reference. The layers' sample has no experts.
            find_fused("moe_block", self._device, self._dtype, found.request.rows, backend)
        self._found, self._asked_backend = found, backend
        if _takes_a_step_elsewhere(found, backend):
            self._run = _step_by_step(layers, found.request, backend)
        else:
            self._run = found.implementation.capture(found.request, layers)

    def buffer_kinds(self, batch: int) -> list[BufferKind]:
        """What each layer's span must lie in."""
        if batch not in self._kinds:
            kinds = [layer.buffer_kind(batch, self._dtype, self._device) for layer in self.layers]
            self._kinds[batch] = kinds
        return self._kinds[batch]

    def __call__(
        self, x: Tensor, positions: Sequence[Positions], spans: Sequence[CacheSpan]
    ) -> Tensor:
        """Run x [batch, tokens, width]. If this raises NotFusable, it has written nothing."""
        lengths = [span.length for span in spans]
        self._check_call(x, positions, lengths)
        for span, kind in zip(spans, self.buffer_kinds(len(x)), strict=True):
            require(_fits(span, kind, x.shape[1]), "the cache does not fit the layers")
        run = self._run if all(span.coded is None for span in spans) else self._run_on_codes
        return run(x.contiguous(), positions, spans)

    def in_turn(
        self,
        x: Tensor,
        positions: Sequence[Positions],
        lengths: Sequence[int],
        spans: Iterable[CacheSpan],
    ) -> Tensor:
        """The same for a quantized cache, whose owner encodes each layer's keys as they are made.

        A span is taken only when the layer before has run. `lengths` has the length of each.
        """
        self._check_call(x, positions, lengths)

        def checked() -> Iterator[CacheSpan]:
            for span, kind, length in zip(spans, self.buffer_kinds(len(x)), lengths, strict=True):
                if span.length != length or not _fits(span, kind, x.shape[1]):
                    raise ValueError("The cache does not fit the layers.")
                yield span

        return self._run_on_codes(x.contiguous(), positions, checked())

    def on_static_cache(
        self, x: Tensor, positions: Sequence[Positions], spans: Sequence[StaticSpan]
    ) -> Tensor:
        """The same for a cache of fixed size. The caller moves its positions on."""
        run = self._run_on_static_cache
        if isinstance(run, str):
            raise NotFusable(run)
        for span, kind in zip(spans, self.buffer_kinds(len(x)), strict=True):
            require(_static_fits(span, kind), "the cache does not fit the layers")
        self._check_call(x, positions, [span.keys.shape[2] for span in spans])
        require(not any(where.is_causal for where in positions), "a static cache needs a mask")
        return run(x.contiguous(), positions, spans)

    @property
    def takes_static_cache(self) -> bool:
        return not isinstance(self._run_on_static_cache, str)

    @functools.cached_property
    def _run_on_static_cache(self) -> Kernel | str:
        request = self._found.request
        try:
            found = find_fused(
                "static_layers", request.device, request.dtype, request.rows, self._asked_backend
            )
            require(found.implementation is self._found.implementation, "another backend has it")
            return found.implementation.capture(found.request, self.layers)
        except NotFusable as reason:
            return str(reason)

    @functools.cached_property
    def _run_on_codes(self) -> Kernel:
        """A backend's layers read codes only if its own `coded_attention` has passed its check."""
        request, backend = self._found.request, self._asked_backend
        found = find_fused("coded_attention", request.device, request.dtype, request.rows, backend)
        if found.implementation is self._found.implementation:
            return self._run
        return _step_by_step(self.layers, request, backend)

    def _check_call(
        self, x: Tensor, positions: Sequence[Positions], lengths: Sequence[int]
    ) -> None:
        check_input(x, self._width, self._dtype, self._device)
        pairs = zip(positions, lengths, strict=True)
        for (_, length), where in {(id(where), length): where for where, length in pairs}.items():
            self._check_positions(where, len(x), x.shape[1], length)

    def _check_positions(self, where: Positions, batch: int, tokens: int, length: int) -> None:
        size = where.cos.shape[-1]
        for angles in (where.cos, where.sin):
            fits = angles.shape in ((batch, tokens, size), (1, tokens, size))
            require(
                fits and is_plain_float(angles, self._device) and angles.stride(2) == 1,
                "the rotary embedding is of an unknown kind",
            )
        require(size % 2 == 0 and size <= self._smallest_head, "the rotary embedding does not fit")
        require(
            where.mask is None
            or is_readable_mask(where.mask, (batch, 1, tokens, length), self._device),
            "the attention mask is of an unknown kind",
        )


def _fits(span: CacheSpan, kind: BufferKind, tokens: int) -> bool:
    buffer, first, end, _ = span
    return buffer.kind == kind and 0 <= first <= end - tokens <= buffer.capacity - tokens


def _static_fits(span: StaticSpan, kind: BufferKind) -> bool:
    keys, values, position = span
    shape = keys.shape
    return (
        type(keys) is type(values) is type(position) is Tensor
        and len(shape) == 4
        and shape == values.shape == (kind.batch, kind.heads, shape[2], kind.key_size)
        and keys.dtype is values.dtype is kind.dtype
        and keys.device == values.device == position.device == kind.device
        and keys.is_contiguous()
        and values.is_contiguous()
        and (keys.data_ptr() | values.data_ptr()) % 16 == 0
        and position.dtype is torch.int64
        and position.numel() == 1
    )


def _step_by_step(layers: Sequence[DecoderLayer], request: Request, backend: str) -> Kernel:
    """Run each step on the backend that the chooser picks for that step."""
    step = functools.partial(
        find_kernel, device=request.device, dtype=request.dtype, rows=request.rows, backend=backend
    )
    return lambda x, positions, spans: decoder_layers(x, layers, positions, spans, step)
