"""Tier 3: a model's decoder layers, all run by one call of a backend.

The model's own `forward` still runs, and so makes the masks, the rotary embedding and the cache.
`stand_ins.py` gathers the arguments that it has for each layer, and hands them to the list below.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels.blocks import BufferKind, CacheSpan, KeyValueBuffer, Positions
from hf_quant_kernels.formats.cache_codes import CODE_BLOCK
from hf_quant_kernels.implementation import FailedCheck
from hf_quant_kernels.ops.block_checks import NotFusable, require
from hf_quant_kernels.ops.blocks import FusedLayers

from .. import host
from ..kv_cache import QuantizedCache
from . import compiled, static_cache
from .cache import growing_layers
from .classes import ordinary_class
from .families import ReadLayer, read_layer
from .masks import with_even_blind_rows
from .preparing import may_fuse, prepared, reader_of, require_agreement
from .reading import ModuleReader
from .shares import Share, example_for, moved, shares_of
from .stand_ins import Arguments, RunsAllLayers, StandIns, wrap_forward

# A layer's arguments that the fused call reads, or that change nothing inside a layer.
KNOWN_ARGUMENTS = frozenset(
    {
        *host.CACHE_NAMES,
        *("attention_mask", "position_embeddings", "position_ids", "cache_position", "use_cache"),
        *("return_dict", "logits_to_keep", "labels", "num_items_in_batch", "token_type_ids"),
        "is_causal",
    }
)

Prepared = tuple[FusedLayers, Sequence[ReadLayer]]


class FusedLayerList(RunsAllLayers):
    family: str  # a key of FAMILIES

    def __getitem__(self, index: Any) -> Any:
        is_gathering = (
            torch.compiler.is_dynamo_compiling() and self.fusion_memo.for_tracing.is_gathering
        )
        if is_gathering and isinstance(index, slice) and not index.start and not index.step:
            self.fusion_memo.for_tracing.is_gathering = False  # even if the layers then raise
            return StandIns(self)[index]
        if isinstance(index, slice):  # PyTorch would make a list of this class, with no memo
            return nn.ModuleList(list(host.submodule_table(self).values())[index])
        return super().__getitem__(index)  # type: ignore[misc]

    def __delitem__(self, index: Any) -> None:
        self.fusion_memo.clear()  # it would keep the layer alive until the next call
        super().__delitem__(index)  # type: ignore[misc]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        wrap_forward(self.family)  # an unpickled model may be this process's first

    def run(self, x: Tensor, calls: list[Arguments]) -> Tensor:
        """Run the layers fused if that is safe, and otherwise one by one."""
        if torch.compiler.is_dynamo_compiling():
            return self._run_traced(x, calls)
        is_allowed = x.dim() == 3 and may_fuse(x)
        shares = self.prepare(x, len(calls)) if is_allowed else ""
        if static_cache.is_static(cache := _cache_in(calls[-1])):
            is_allowed = is_allowed and static_cache.is_unpatched(cache)
            rehearsal = self._rehearsal(x, calls, shares) if is_allowed else None
            self.fusion_memo.for_tracing.rehearsal = rehearsal
        if isinstance(shares, str):
            return self._run_one_by_one(x, calls, 0)
        for share, (fused, read) in shares.items():
            x, own_calls = moved(share, x, calls)
            try:
                x = _run_fused(fused, read, x, own_calls)
                continue
            except NotFusable as refusal:
                self._note(refusal)
            x = self._run_one_by_one(x, own_calls, share.first)
        return x

    def _run_one_by_one(self, x: Tensor, calls: list[Arguments], first: int) -> Tensor:
        layers = list(host.submodule_table(self).values())[first:]
        for layer, arguments in zip(layers, calls, strict=False):
            x = layer(x, **arguments)
        return x

    def _run_traced(self, x: Tensor, calls: list[Arguments]) -> Tensor:
        rehearsal, out = self.fusion_memo.for_tracing.rehearsal, None
        if rehearsal is not None and _are_known(calls[-1]):
            out = compiled.run_traced(self, rehearsal, x, calls, _cache_in(calls[-1]))
        return self._run_one_by_one(x, calls, 0) if out is None else out

    def _rehearsal(
        self, x: Tensor, calls: list[Arguments], shares: dict[Share, Prepared] | str
    ) -> compiled.Rehearsal | None:
        """Get ready for the steps that follow a call with a static cache, which may be compiled."""
        token, whole = x[:, :1], Share(0, len(calls))
        shares = shares if x.shape[1] == 1 else self.prepare(token, len(calls))
        if (
            isinstance(shares, str)
            or whole not in shares
            or not shares[whole][0].takes_static_cache
        ):
            return None
        cos, reader = calls[-1]["position_embeddings"][0], reader_of(self, whole)
        if reader is None:  # another thread has just changed the model
            return None
        try:
            return compiled.rehearsal_for(self, reader, *shares[whole], token, cos)
        except NotFusable as refusal:
            self._note(refusal)
            return None

    def _note(self, refusal: NotFusable) -> None:
        if isinstance(refusal, FailedCheck):
            self.fusion_memo.clear()  # preparing again is refused, with a reason for `report`

    def prepare(self, x: Tensor, count: int) -> dict[Share, Prepared] | str:
        """The first `count` layers, fused for inputs like `x`; or why one of them cannot be."""
        shares = {}
        for share in shares_of(self, count):
            fused = self._prepare_share(example_for(share, x), share)
            if isinstance(fused, str):
                return fused
            shares[share] = fused
        return shares

    def _prepare_share(self, x: Tensor, share: Share) -> Prepared | str:
        def describe(reader: ModuleReader) -> list[ReadLayer]:
            reader.skips_moving_hooks = share.device is not None
            layers = reader.children(self, share.first, share.end)
            return [read_layer(reader, self.family, each) for each in layers]

        def build(read: list[ReadLayer], backend: str) -> Prepared:
            fused = FusedLayers([each.block for each in read], x, backend)
            layers = list(host.submodule_table(self).values())[share.first :]
            for layer, each in zip(layers, read, strict=False):
                _compare(layer, each, x, backend)
            return fused, read

        return prepared(self, x, describe, build, share)


def _are_known(arguments: Arguments) -> bool:
    return all(
        name in KNOWN_ARGUMENTS or each is None or (each is False and name.startswith("output_"))
        for name, each in arguments.items()
    )


def _cache_in(arguments: Arguments) -> Any:
    for name in host.CACHE_NAMES:
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def _run_fused(
    fused: FusedLayers, read: Sequence[ReadLayer], x: Tensor, calls: list[Arguments]
) -> Tensor:
    batch, tokens, _ = x.shape
    require(_are_known(calls[-1]), "an argument is unknown")
    kinds, cache = fused.buffer_kinds(batch), _cache_in(calls[-1])
    if static_cache.is_static(cache):
        return _run_on_static_cache(fused, read, x, calls, cache)
    if cache is None:
        # No layer's keys are needed once it has run, so layers share their room.
        room = {
            kind: CacheSpan(KeyValueBuffer.empty(kind, tokens), 0, tokens) for kind in set(kinds)
        }
        layers, spans = [], [room[kind] for kind in kinds]
    else:
        layers = growing_layers(cache, [each.cache_index for each in read])
        if isinstance(cache, QuantizedCache):
            require(cache.backend in ("auto", fused.backend), "the cache names another backend")
            if tokens > CODE_BLOCK:
                lengths = [layer.get_mask_sizes(tokens)[0] for layer in layers]
                positions = _positions(read, calls, lengths, tokens)
                return fused.in_turn(x, positions, lengths, _in_turn(layers, kinds, tokens))
        spans = [layer.reserve(kind, tokens) for layer, kind in zip(layers, kinds, strict=True)]
    out = fused(x, _positions(read, calls, [span.length for span in spans], tokens), spans)
    for layer, span in zip(layers, spans, strict=False):
        layer.commit(span)
    return out


def _run_on_static_cache(
    fused: FusedLayers, read: Sequence[ReadLayer], x: Tensor, calls: list[Arguments], cache: Any
) -> Tensor:
    tokens = x.shape[1]
    layers = static_cache.writable_layers(cache, [each.cache_index for each in read], tokens)
    if layers is None or not static_cache.is_unpatched(cache):
        raise NotFusable("the static cache is empty, has a full window, or is of an unknown kind")
    spans = [static_cache.span_of(layer) for layer in layers]
    positions = _positions(read, calls, [layer.max_cache_len for layer in layers], tokens)
    out = fused.on_static_cache(x, positions, spans)
    static_cache.count_on_device(spans, tokens)
    static_cache.count_on_host(layers, tokens)
    return out


def _in_turn(layers: Sequence[Any], kinds: list[BufferKind], tokens: int) -> Iterator[CacheSpan]:
    """Yield each layer's span for a long prompt. Each is encoded before the next one is made."""
    for layer, kind in zip(layers, kinds, strict=True):
        span = layer.reserve(kind, tokens)
        yield span
        layer.commit(span)


def _positions(
    read: Sequence[ReadLayer], calls: list[Arguments], lengths: list[int], tokens: int
) -> list[Positions]:
    """Each layer's positions. Layers with the same tensors share one, which is checked once."""
    made: dict[tuple[int, int, bool], Positions] = {}
    positions, asks_causal = [], calls[-1].get("is_causal")
    for layer, arguments, length in zip(read, calls, lengths, strict=True):
        angles, mask = arguments["position_embeddings"], arguments["attention_mask"]
        is_causal = False
        if mask is None and tokens > 1 and not layer.is_eager:
            is_causal = layer.is_causal if asks_causal is None else bool(asks_causal)
        if is_causal and length != tokens:
            raise NotFusable("PyTorch would align the causal mask with the first key")
        key = id(angles), id(mask), is_causal
        if key not in made:
            if layer.is_eager and getattr(mask, "dtype", None) is torch.bool:
                raise NotFusable("eager attention would add the mask to its scores")
            cos, sin = angles
            made[key] = Positions(cos, sin, with_even_blind_rows(mask), is_causal)
        positions.append(made[key])
    return positions


def _compare(layer: Any, read: ReadLayer, like: Tensor, backend: str) -> None:
    def both_results(noise: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        tokens, block = 5, read.block
        # A small residual keeps its rounding from hiding what the branches add to it.
        x, angles = noise(1, tokens, like.shape[-1]) / 64, noise(1, tokens, block.heads.size)
        rotation = angles.cos(), angles.sin()
        mask = like.new_full((1, 1, tokens, tokens), torch.finfo(like.dtype).min).triu(1)
        alone = FusedLayers([block], x, backend)
        span = CacheSpan(KeyValueBuffer.empty(alone.buffer_kinds(1)[0], tokens), 0, tokens)
        fused = alone(x, [Positions(*rotation, mask, False)], [span])
        return fused - x, layer(x, attention_mask=mask, position_embeddings=rotation) - x

    require_agreement(ordinary_class(layer), read._replace(cache_index=0), like, both_results)
