"""Tier 3: a model's decoder layers, all run by one native call.

The model's own `forward` still runs, and so makes the masks, the rotary embedding and the cache.
`stand_ins.py` gathers the arguments that it has for each layer, and hands them to the list below.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels.blocks import BufferKind, CacheSpan, KeyValueBuffer, Positions
from hf_quant_kernels.formats.cache_codes import CODE_BLOCK
from hf_quant_kernels.ops.block_checks import NotFusable, require
from hf_quant_kernels.ops.blocks import FusedLayers

from .. import host
from ..kv_cache import QuantizedCache
from .cache import growing_layers
from .classes import ordinary_class
from .families import ReadLayer, read_layer
from .masks import with_even_blind_rows
from .preparing import may_fuse, prepared, require_agreement
from .reading import Reader
from .stand_ins import Arguments, RunsAllLayers, wrap_forward

# A layer's arguments that the fused call reads, or that change nothing inside a layer.
KNOWN_ARGUMENTS = frozenset(
    {
        *host.CACHE_NAMES,
        *("attention_mask", "position_embeddings", "position_ids", "cache_position", "use_cache"),
        *("return_dict", "logits_to_keep", "labels", "num_items_in_batch", "token_type_ids"),
        "is_causal",
    }
)


class FusedLayerList(RunsAllLayers):
    family: str  # a key of FAMILIES

    def __getitem__(self, index: Any) -> Any:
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
        fused = self.prepare(x, len(calls)) if x.dim() == 3 and may_fuse(x) else ""
        if not isinstance(fused, str):
            try:
                return _run_fused(*fused, x, calls)
            except NotFusable:
                pass
        for layer, arguments in zip(host.submodule_table(self).values(), calls, strict=False):
            x = layer(x, **arguments)
        return x

    def prepare(self, x: Tensor, count: int) -> tuple[FusedLayers, Sequence[ReadLayer]] | str:
        """The first `count` layers, fused for inputs like `x`; or why they cannot be."""

        def describe(reader: Reader) -> list[ReadLayer]:
            return [read_layer(reader, self.family, each) for each in reader.children(self, count)]

        def build(read: list[ReadLayer], backend: str) -> tuple[FusedLayers, list[ReadLayer]]:
            fused = FusedLayers([each.block for each in read], x, backend)
            for layer, each in zip(host.submodule_table(self).values(), read, strict=False):
                _compare(layer, each, x, backend)
            return fused, read

        return prepared(self, x, describe, build, count)


def _run_fused(
    fused: FusedLayers, read: Sequence[ReadLayer], x: Tensor, calls: list[Arguments]
) -> Tensor:
    batch, tokens, _ = x.shape
    last = calls[-1]
    for name in last.keys() - KNOWN_ARGUMENTS:
        is_off = last[name] is None or (last[name] is False and name.startswith("output_"))
        require(is_off, "an argument is unknown")
    kinds = fused.buffer_kinds(batch)
    cache = next((last[name] for name in host.CACHE_NAMES if last.get(name) is not None), None)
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


def _in_turn(layers: Sequence[Any], kinds: list[BufferKind], tokens: int) -> Iterator[CacheSpan]:
    """Each layer encodes a long prompt's keys and values before the next has room for its own."""
    for layer, kind in zip(layers, kinds, strict=True):
        span = layer.reserve(kind, tokens)
        yield span
        layer.commit(span)


def _positions(
    read: Sequence[ReadLayer], calls: list[Arguments], lengths: list[int], tokens: int
) -> list[Positions]:
    """One object serves all the layers that were given the same tensors, and is checked once."""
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
