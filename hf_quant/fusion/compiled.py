"""Fused layers under `torch.compile`: a decoding step on a static cache, as one custom op.

Recognising layers and checking kernels cannot be traced. So an eager call with a static cache, such
as the prompt's in `generate`, does both and leaves a `Rehearsal`, or takes away the one that no
longer holds. Traced code uses the op only for a step that is just like the one rehearsed.
"""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_quant_kernels.blocks import Positions, StaticSpan
from hf_quant_kernels.ops.blocks import FusedLayers
from hf_quant_kernels.ops.tracing import is_exporting
from hf_quant_kernels.selfcheck import filled, outline, tensors_in

from .. import host
from . import static_cache
from .families import ReadLayer
from .guards import Guard, guarded_weights, make_guards
from .masks import without_blind_rows
from .reading import ModuleReader
from .stand_ins import Arguments

# This gives the layers without their tensors, and the backend, for a rehearsal's key. The key is a
# hash of those two, so one graph serves every model of a kind.
_outlines: dict[str, tuple[Any, str]] = {}
# The keys here are those of `_whereabouts`. A model's memo keeps the values alive.
_prepared: weakref.WeakValueDictionary[tuple[Any, ...], FusedLayers] = weakref.WeakValueDictionary()
_rehearsals: weakref.WeakKeyDictionary[FusedLayers, dict[Any, Any]] = weakref.WeakKeyDictionary()


class StepKind(NamedTuple):
    """The kind of step whose kernels have passed their checks."""

    batch: int
    width: int
    dtype: torch.dtype
    angles: int
    angle_dtype: torch.dtype
    is_eager: bool  # eager attention has float masks, and "sdpa" boolean ones


class Rehearsal(NamedTuple):
    """What an eager call leaves for the traced steps that follow it."""

    key: str
    step: StepKind
    guards: tuple[Guard, ...]
    weight_count: int
    cache_indices: tuple[int, ...]


def rehearsal_for(
    layers: nn.Module,
    reader: ModuleReader,
    fused: FusedLayers,
    read: Sequence[ReadLayer],
    x: Tensor,
    cos: Tensor,
) -> Rehearsal | None:
    """Rehearse the steps whose input is like x [batch, 1, width], or raise NotFusable."""
    step = StepKind(len(x), x.shape[2], x.dtype, cos.shape[-1], cos.dtype, read[0].is_eager)
    known = _rehearsals.setdefault(fused, {})
    if step not in known:
        _rehearse(fused, step, x.device)
        described, weights = (
            (outline(tuple(fused.layers)), reader.backend),
            tensors_in(fused.layers),
        )
        key = hashlib.sha256(repr(described).encode()).hexdigest()
        _outlines[key] = described
        _prepared[_whereabouts(key, x, weights)] = fused
        guards = make_guards(layers, reader, weights)
        indices = tuple(each.cache_index for each in read)
        known[step] = guards and Rehearsal(key, step, guards, len(weights), indices)
    return known[step]


def _whereabouts(key: str, x: Tensor, weights: list[Tensor]) -> tuple[Any, ...]:
    return key, len(x), x.dtype, *map(Tensor.data_ptr, weights)


def _rehearse(fused: FusedLayers, step: StepKind, device: torch.device) -> None:
    """Run a step on a cache of one position. The op could not step aside from a failed check."""

    def zeros(*shape: int, dtype: torch.dtype = step.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    kinds, angles = fused.buffer_kinds(step.batch), zeros(1, 1, step.angles, dtype=step.angle_dtype)
    room = {
        kind: StaticSpan(
            zeros(kind.batch, kind.heads, 1, kind.key_size),
            zeros(kind.batch, kind.heads, 1, kind.value_size),
            zeros(dtype=torch.int64),
        )
        for kind in set(kinds)
    }
    where = _positions(
        angles, angles, zeros(1, 1, 1, 1, dtype=step.dtype if step.is_eager else torch.bool)
    )
    x = zeros(step.batch, 1, step.width)
    fused.on_static_cache(x, [where] * len(kinds), [room[kind] for kind in kinds])


def _positions(cos: Tensor, sin: Tensor, mask: Tensor) -> Positions:
    if mask.is_floating_point():
        mask = without_blind_rows(mask)
    return Positions(cos.contiguous(), sin.contiguous(), mask.contiguous(), is_causal=False)


def run_traced(
    layers: nn.Module, rehearsal: Rehearsal, x: Tensor, calls: list[Arguments], cache: Any
) -> Tensor | None:
    """The layers' result, or None if the ordinary code must be traced."""
    step = rehearsal.step
    if (
        is_exporting()
        or torch.is_autocast_enabled(x.device.type)
        or host.is_watched()
        or not static_cache.is_static(cache)
        or len(calls) != len(rehearsal.cache_indices)
        or x.shape != (step.batch, 1, step.width)
        or x.dtype != step.dtype
    ):
        return None
    cached = static_cache.writable_layers(cache, rehearsal.cache_indices, 1)
    if cached is None or not all(
        _is_rehearsed(step, x, *pair) for pair in zip(calls, cached, strict=True)
    ):
        return None
    weights = guarded_weights(layers, rehearsal.guards, rehearsal.weight_count)
    if weights is None:
        return None
    distinct, places = _distinct_positions(calls)
    out = _static_layers(
        x,
        rehearsal.key,
        weights,
        [cos for cos, _, _ in distinct],
        [sin for _, sin, _ in distinct],
        [mask for _, _, mask in distinct],
        places,
        [layer.keys for layer in cached],
        [layer.values for layer in cached],
        [layer.cumulative_length for layer in cached],
    )
    static_cache.count_on_host(cached, 1)
    return out


def _distinct_positions(calls: list[Arguments]) -> tuple[list[tuple[Tensor, ...]], list[int]]:
    """Each cos, sin and mask once, and which of them each layer takes. Inductor would compute a
    tensor again for every place that it has among an op's arguments."""
    distinct: list[tuple[Tensor, ...]] = []
    places = []
    for arguments in calls:
        (cos, sin), mask = arguments["position_embeddings"], arguments["attention_mask"]
        same = [i for i, (a, b, c) in enumerate(distinct) if a is cos and b is sin and c is mask]
        if not same:
            distinct.append((cos, sin, mask))
        places.append(same[0] if same else len(distinct) - 1)
    return distinct, places


def _is_rehearsed(step: StepKind, x: Tensor, arguments: Arguments, layer: Any) -> bool:
    mask = arguments["attention_mask"]
    if type(mask) is not Tensor or mask.dtype != (step.dtype if step.is_eager else torch.bool):
        return False
    expected: list[tuple[Tensor, tuple[int, ...]]] = [(mask, (1, 1, layer.keys.shape[2]))]
    for angles in arguments["position_embeddings"]:
        if angles.dtype != step.angle_dtype:
            return False
        expected.append((angles, (1, step.angles)))
    for tensor, shape in expected:
        if tensor.shape[1:] != shape or tensor.device != x.device:
            return False
        if tensor.shape[0] != 1 and tensor.shape[0] != step.batch:
            return False
    return (
        layer.keys.dtype == x.dtype
        and layer.keys.device == x.device
        and layer.keys.shape[0] == step.batch
    )


@torch.library.custom_op("hf_quant::static_layers", mutates_args=("keys", "values", "lengths"))
def _static_layers(
    x: Tensor,
    key: str,
    weights: list[Tensor],
    cos: list[Tensor],
    sin: list[Tensor],
    masks: list[Tensor],
    places: list[int],
    keys: list[Tensor],
    values: list[Tensor],
    lengths: list[Tensor],
) -> Tensor:
    """`places`, `keys`, `values` and `lengths` have an entry for each layer. A layer's place is its
    index in `cos`, `sin` and `masks`."""
    fused = _prepared.get(_whereabouts(key, x, weights))
    if fused is None:  # a weight has moved since the last eager call
        layers, backend = _outlines[key]
        fused = FusedLayers(filled(layers, weights), x, backend)
    distinct = list(map(_positions, cos, sin, masks))
    positions = [distinct[place] for place in places]
    spans = list(map(StaticSpan, keys, values, lengths))
    out = fused.on_static_cache(x, positions, spans)
    static_cache.count_on_device(spans, 1)
    return out


@_static_layers.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)
