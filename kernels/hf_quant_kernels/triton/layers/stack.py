"""Runs a stack of decoder layers. Layers of one kind share a recording, which is checked once."""

import warnings
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...blocks import CacheSpan, DecoderLayer, Positions, StaticSpan
from ...implementation import FailedCheck, Kernel, NotFusable, Request, require
from ...selfcheck import outline, tensors_in
from .. import guard, launch
from ..replay import ALIGNMENT, Script, aligned
from ..tiles import card_of
from . import checking, stages
from .attention import Cached, Place
from .recording import Inputs, as_numbers, record
from .stages import Block, Stage
from .steps import Steps

Span = CacheSpan | StaticSpan
UNCHECKED = "a CUDA graph is being captured before the layers have run once at this size"

# The verdicts of the first-use checks. They hold no tensor, so they keep no model's memory alive.
_passed: set[Hashable] = set()
_faults: dict[Hashable, str] = {}


class CapturedLayers:
    """The kernel of "decoder_layers" and of "static_layers", for these layers."""

    def __init__(
        self, request: Request, layers: Sequence[DecoderLayer], coded_attention: Kernel
    ) -> None:
        request = replace(request, op="decoder_layers")  # both take the same steps
        self._steps, self._device = Steps(request, card_of(request.device)), request.device
        self._coded_attention = coded_attention
        following = [*(layer.before_attention for layer in layers[1:]), None]
        self._blocks = [
            Block(layer, norm, index == len(layers) - 1)
            for index, (layer, norm) in enumerate(zip(layers, following, strict=True))
        ]
        self._addresses = [as_numbers(tensors_in(block)) for block in self._blocks]
        is_aligned = not any(each % ALIGNMENT for listed in self._addresses for each in listed)
        require(is_aligned, f"a weight's address is not a multiple of {ALIGNMENT}")

        # A layer's kind is the number of the first layer that differs from it only in its values.
        self._outlines = [(request, outline(block)) for block in self._blocks]
        firsts: dict[Hashable, int] = {}
        self._kinds = [firsts.setdefault(each, i) for i, each in enumerate(self._outlines)]
        for key, index in firsts.items():
            self._steps.require_kernels(layers[index])
            if key in _faults:
                raise NotFusable(_faults[key])
        self._scripts: dict[Hashable, Script | None] = {}

    def __call__(self, x: Tensor, positions: Sequence[Positions], spans: Iterable[Span]) -> Tensor:
        with launch.made_current(self._device):
            return self._run(x, positions, spans)

    def _run(self, x: Tensor, positions: Sequence[Positions], spans: Iterable[Span]) -> Tensor:
        spans, x = list(spans), x.clone() if x.data_ptr() % ALIGNMENT else x
        # Everything that may refuse the call comes before the first launch. Layers of one kind with
        # the same positions share all of it.
        entry = self._script(stages.enter, 0, x, None, None)
        shared: dict[Hashable, _Call] = {}
        calls = []
        for kind, where, span in zip(self._kinds, positions, spans, strict=True):
            is_coded = isinstance(span, CacheSpan) and span.coded is not None
            if (call := shared.get(key := (kind, id(where), is_coded))) is None:
                cached, place = Cached.of(span), Place.of(where)
                if is_coded:
                    first = self._script(stages.before_attention, kind, x, cached, place)
                    scripts = [first, self._script(stages.after_attention, kind, x, None, None)]
                else:
                    scripts = [self._script(stages.whole_layer, kind, x, cached, place)]
                call = shared[key] = _Call(where, place, is_coded, scripts)
            calls.append(call)
        if entry is None:
            return self._launch_steps(x, calls, spans)
        return self._replay(x, calls, spans, entry, shared.values())

    def _launch_steps(self, x: Tensor, calls: list["_Call"], spans: list[Span]) -> Tensor:
        """Where recordings cannot be replayed, each launch goes through Triton's dispatch."""
        steps, state = self._steps, stages.enter(self._steps, self._blocks[0], None, x)
        for block, call, span in zip(self._blocks, calls, spans, strict=True):
            hidden, normed = state
            inputs = block, hidden, normed.view(x.shape), Cached.of(span), call.place
            if call.is_coded:
                (query,) = stages.before_attention(steps, *inputs)
                attended = self._attend_to_codes(block, query, call.positions, span)
                state = stages.after_attention(steps, block, hidden, attended)
            else:
                state = stages.whole_layer(steps, *inputs)
        return state[0].view(x.shape)

    def _replay(
        self,
        x: Tensor,
        calls: list["_Call"],
        spans: list[Span],
        entry: Script,
        distinct: Collection["_Call"],
    ) -> Tensor:
        """Each script is given its values in the order that `recording.record` describes."""
        # Each layer reads one pair of `hidden` and x, and writes the other. Layers run in turn on
        # one stream, so they all share the scratch memory that follows.
        size = aligned(x.numel() * 4)
        needed = max(script.scratch_bytes for call in distinct for script in call.scripts)
        out, memory = torch.empty_like(x), x.new_empty(4 * size + needed, dtype=torch.uint8)
        start, stream = memory.data_ptr(), launch.stream_reader()(self._device.index)
        state, spare = [start, start + size], [start + 2 * size, start + 3 * size]
        for call in distinct:
            call.numbers = as_numbers(call.place)
            call.rests = [script.rest(start + 4 * size, stream) for script in call.scripts]

        entry.run([*self._addresses[0], x.data_ptr(), *state, *entry.rest(0, stream)])
        for block, weights, call, span in zip(
            self._blocks, self._addresses, calls, spans, strict=True
        ):
            inputs = [*weights, *state, *_cache_numbers(span), *call.numbers]
            written = [out.data_ptr()] if block.is_last else spare
            if call.is_coded:
                heads = block.layer.heads
                query = x.new_empty((*x.shape[:2], heads.query_heads, heads.size))
                call.scripts[0].run([*inputs, query.data_ptr(), *call.rests[0]])
                attended = self._attend_to_codes(block, query, call.positions, span)
                inputs = [*weights, state[0], attended.data_ptr()]
            call.scripts[-1].run([*inputs, *written, *call.rests[-1]])
            state, spare = spare, state
        return out

    def _attend_to_codes(self, block: Block, query: Tensor, where: Positions, span: Any) -> Tensor:
        seen = span.coded, span.keys, span.values, where.mask, where.is_causal
        return self._coded_attention(query.transpose(1, 2), *seen, block.layer.scoring)

    def _script(
        self, stage: Stage, kind: int, x: Tensor, cached: Cached | None, place: Place | None
    ) -> Script | None:
        """A stage that has passed its check. None if it must be launched step by step."""
        variant = stage, x.shape, cached and cached.position is None, place and place.variant
        if (kind, variant) not in self._scripts:
            key = self._outlines[kind], variant
            is_unchecked = guard.needs_check(self._device) and key not in _passed
            # The check waits for the GPU, which a capture forbids.
            require(not (is_unchecked and guard.is_capturing(self._device)), UNCHECKED)
            example = _example(stage, self._blocks[kind], x, cached, place)
            self._scripts[kind, variant] = self._make_script(stage, kind, example, is_unchecked)
            if is_unchecked:
                _passed.add(key)
        return self._scripts[kind, variant]

    def _make_script(self, stage: Stage, kind: int, example: Inputs, checks: bool) -> Script | None:
        try:
            script = record(self._steps, stage, example) if launch.can_skip_dispatch() else None
            if checks:
                with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                    checking.check(self._steps, stage, example, script)
        except torch.OutOfMemoryError:  # this says nothing about the kernels
            raise NotFusable("the GPU has no room for a fused layer's first-use check") from None
        except Exception as error:
            if not checks:
                raise
            reason = str(error)
            if not isinstance(error, FailedCheck):
                reason = f"its layer kernels failed ({type(error).__name__}: {error})"
            _faults[self._outlines[kind]] = reason
            warnings.warn(f"hf_quant is using the slower, unfused path: {reason}.", stacklevel=2)
            raise FailedCheck(reason) from error
        return script


@dataclass
class _Call:
    """What some layers share in one call of the stack."""

    positions: Positions
    place: Place
    is_coded: bool
    scripts: list[Any]  # one for each stage of such a layer
    numbers: list[int] = field(default_factory=list)  # `as_numbers(place)`
    rests: list[list[Any]] = field(default_factory=list)  # each script's `Script.rest`


def _cache_numbers(span: Span) -> tuple[int, ...]:
    """`as_numbers(Cached.of(span))`, with less Python, as this runs for each layer and token."""
    if isinstance(span, StaticSpan):
        keys, values, position = span
        capacity = keys.shape[2]
        return keys.data_ptr(), values.data_ptr(), position.data_ptr(), capacity, 0, capacity
    keys, values, _, capacity = span.buffer
    return keys.data_ptr(), values.data_ptr(), capacity, span.first, span.end


def _example(
    stage: Stage, block: Block, x: Tensor, cached: Cached | None, place: Place | None
) -> Inputs:
    """Inputs with the shapes and dtypes that the stage gets when the stack is called with x."""
    batch, tokens, width = x.shape
    hidden = torch.empty((batch * tokens, width), dtype=torch.float32, device="meta")
    columns = block.layer.output.shape[1] if stage is stages.after_attention else width
    own = torch.empty((batch, tokens, columns), dtype=x.dtype, device="meta")
    return Inputs(block, None if stage is stages.enter else hidden, own, cached, place)
