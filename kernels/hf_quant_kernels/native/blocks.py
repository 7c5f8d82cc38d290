"""The fused operations, as calls into the native library. `ops/` has checked every size."""

import ctypes
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..blocks import (
    FEW_ROWS,
    CacheSpan,
    DecoderLayer,
    Heads,
    Mlp,
    Moe,
    Norm,
    Positions,
    Projection,
    Scoring,
)
from ..formats.cache_codes import CodedSpan
from ..implementation import Kernel
from . import block_structs as structs
from . import interface as c
from .calls import TYPES, check, threads

# A long prompt returns to Python about this often, so that Ctrl-C can stop it. Returning after each
# layer would be slower, because every call has to get fresh scratch memory from the system.
SECONDS_IN_A_CALL = 0.5

_pack_cache = c.packer(c.CLayerCache)


class NativeBlockKernels:
    """Each method but `capture` runs the operation of its name."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def pre_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        check(self._library.hfq_pre_norm(structs.rows(x, out, x.dtype), structs.norm(norm)))
        return out

    def post_norm(
        self, residual: Tensor, branch: Tensor, norm: Norm | None, scale: float
    ) -> Tensor:
        # The library changes both tensors in place.
        branch, out = branch.clone(), residual.clone()
        rows = structs.rows(branch, out, out.dtype)
        check(self._library.hfq_post_norm(rows, structs.norm(norm), scale))
        return out

    def float_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.projections(x, [Projection(weight, bias)], x.dtype)

    def projections(self, x: Tensor, matrices: Sequence[Projection], dtype: torch.dtype) -> Tensor:
        out = x.new_empty((*x.shape[:-1], sum(each.shape[0] for each in matrices)))
        array = (c.CMatrix * len(matrices))(*structs.matrices(matrices))
        check(self._library.hfq_projections(structs.rows(x, out, dtype), array, len(array)))
        return out

    def rotary_append(
        self, qkv: Tensor, heads: Heads, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        qkv = qkv.clone()  # the library changes it in place
        query = qkv.new_empty((*qkv.shape[:2], heads.query_heads, heads.size))
        status = self._library.hfq_rotary_append(
            structs.rows(qkv, query, keys.dtype),
            structs.heads(heads),
            structs.positions(Positions(cos, sin, None, False)),
            structs.cache(keys, values),
        )
        check(status)
        return query.transpose(1, 2)

    def attention(self, query: Tensor, *rest: Any) -> Tensor:
        return self.coded_attention(query, None, *rest)

    def coded_attention(
        self,
        query: Tensor,
        coded: CodedSpan | None,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        scoring: Scoring,
    ) -> Tensor:
        batch, heads, tokens, size = query.shape
        _, key_heads, _, value_size = values.shape
        out = query.new_empty((batch, tokens, heads, value_size))
        sizes = batch, tokens, value_size, TYPES[keys.dtype], threads()
        status = self._library.hfq_attention(
            c.CRows(c.CValues(), structs.values(out), *sizes),
            structs.strided(query),
            c.CHeads(heads, key_heads, size),
            structs.scoring(scoring),
            c.CPositions(mask=structs.strided(mask), is_causal=is_causal),
            structs.cache(keys, values, coded),
        )
        check(status)
        return out

    def gated_mlp(self, x: Tensor, mlp: Mlp, dtype: torch.dtype) -> Tensor:
        return self.capture("gated_mlp", mlp)(x, dtype)

    def moe_block(self, x: Tensor, moe: Moe, dtype: torch.dtype) -> Tensor:
        return self.capture("moe_block", moe)(x, dtype)

    def decoder_layers(self, x: Tensor, layers: Sequence[DecoderLayer], *rest: Any) -> Tensor:
        return self.capture("decoder_layers", layers)(x, *rest)

    def capture(self, op: str, block: Any) -> Kernel:
        """See `Implementation.capture`. The block's C struct is built once."""
        if op == "decoder_layers":
            return _CapturedLayers(self._library, block)
        is_moe = op == "moe_block"
        function = self._library.hfq_moe_block if is_moe else self._library.hfq_gated_mlp
        struct = structs.moe(block) if is_moe else structs.mlp(block)

        def run(x: Tensor, dtype: torch.dtype) -> Tensor:
            out = x.new_empty((*x.shape[:-1], (block.experts if is_moe else block).down.shape[-2]))
            check(function(structs.rows(x, out, dtype), struct))
            return out

        return run


class _CapturedLayers:
    def __init__(self, library: ctypes.CDLL, layers: Sequence[DecoderLayer]) -> None:
        self._run = library.hfq_decoder_layers
        self._layers = layers  # this keeps their tensors alive
        self._structs = (c.CLayer * len(layers))(*map(structs.layer, layers))

    def __call__(
        self, x: Tensor, positions: Sequence[Positions], spans: Iterable[CacheSpan]
    ) -> Tensor:
        hidden = x.to(torch.float32, copy=True)
        rows = structs.rows(hidden, hidden, x.dtype)
        distinct = {id(each): each for each in positions}
        packed = {key: bytes(structs.positions(each)) for key, each in distinct.items()}
        where = [packed[id(each)] for each in positions]
        if not isinstance(spans, Sequence):
            for struct, place, span in zip(self._structs, where, spans, strict=True):
                check(self._run(rows, struct, place, *_packed_caches([span], x.dtype), 1))
            return hidden.to(x.dtype)
        caches = _packed_caches(spans, x.dtype)
        first, count = 0, len(caches) if rows.batch * rows.tokens <= FEW_ROWS else 1
        while first < len(caches):
            part, start = slice(first, first + count), time.perf_counter()
            arguments = b"".join(where[part]), b"".join(caches[part]), len(caches[part])
            check(self._run(rows, self._structs[first], *arguments))
            first += count
            count = max(1, int(count * SECONDS_IN_A_CALL / (time.perf_counter() - start)))
        return hidden.to(x.dtype)


def _packed_caches(spans: Sequence[CacheSpan], dtype: torch.dtype) -> list[bytes]:
    """What `structs.cache` gives for each span, worked out without making views of its buffer."""
    code, itemsize = TYPES[dtype], dtype.itemsize
    packed = []
    for (keys, values, kind, capacity), first, end, coded in spans:
        size = kind.key_size
        start, head = first * size * itemsize, capacity * size
        rest = code, kind.heads * head, head, size
        key_start, value_start = keys.data_ptr() + start, values.data_ptr() + start
        floats = key_start, *rest, value_start, *rest, end - first
        packed.append(_pack_cache(*floats, *structs.coded_fields(coded)))
    return packed
