"""The first-use check of a fused layer, which runs on its own weights and on noise.

The check thus runs the same kernels as the model. Each step is compared with the reference on the
input that it really got: in a whole layer, a sharp softmax or a near tie among the experts would
turn rounding into large differences, and the residual would hide small ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...blocks import Heads, Mlp, Norm, Positions, Projection, Router, Scoring
from ...formats import PackedWeight
from ...gates import GATES
from ...implementation import FailedCheck, Kernel
from ...reference import attention, blocks, matmul, norms
from ...samples import Sampler
from ...selfcheck import difference, tensors_in, to_device
from .. import launch
from ..replay import Script
from .attention import Cached, Place
from .recording import Inputs, as_numbers, numbers
from .stages import Stage
from .steps import Branch, Steps

# The check's cache has several blocks, and none of these numbers falls on a block's edge.
CAPACITY, FIRST, POSITION = 211, 3, 140


def check(steps: Steps, stage: Stage, like: Inputs, script: Script | None) -> None:
    """Raise FailedCheck unless the stage is right for inputs of this kind, and so is its script."""
    inputs, checked = _noise(like), _CheckedSteps(steps)
    expected = stage(checked, *inputs)
    if script is None:
        return
    again, device = _noise(like), steps.request.device
    actual = [torch.empty_like(each) for each in expected]
    scratch = torch.empty(script.scratch_bytes, dtype=torch.uint8, device=device)
    rest = script.rest(scratch.data_ptr(), launch.stream_reader()(device.index))
    script.run([*numbers(again), *as_numbers(actual), *rest])
    pairs = zip(
        tensors_in((actual, again.cached)), tensors_in((expected, inputs.cached)), strict=True
    )
    if not all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs):
        raise FailedCheck("a replayed layer differs from the launches that it was recorded from")


def _noise(like: Inputs) -> Inputs:
    """Seeded inputs on the device of the weights. Only the shapes and dtypes of `like` count."""
    block, hidden, x, cached, place = like
    make, (batch, tokens, _) = Sampler(x.dtype, 0), x.shape
    hidden = None if hidden is None else make.normal(*hidden.shape, dtype=torch.float32)
    x, device = make.normal(*x.shape), tensors_in(block)[0].device
    if cached is not None and place is not None:
        _, heads, _, size = cached.keys.shape
        keys, values = make.normal(2, batch, heads, CAPACITY, size)
        if cached.position is None:
            cached = Cached(keys.clone(), values.clone(), None, CAPACITY, FIRST, CAPACITY - 2)
        else:
            position = torch.tensor(POSITION, device="cpu")
            cached = Cached(keys.clone(), values.clone(), position, CAPACITY, 0, CAPACITY)
        angles = make.normal(batch, tokens, place.cos.shape[2], dtype=torch.float32)
        rotation = angles.cos().to(place.cos.dtype), angles.sin().to(place.sin.dtype)
        mask = place.mask
        if mask is not None:
            mask = _mask(make.normal(batch, 1, tokens, cached.end - cached.first), mask.dtype)
        place = Place.of(Positions(*rotation, mask, is_causal=cached.position is None))
    return Inputs(block, *to_device((hidden, x, cached, place), device))


def _mask(noise: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return noise.to(dtype).masked_fill(noise < -1, torch.finfo(dtype).min)
    return noise >= -1


class _CheckedSteps:
    """Has the methods of `Steps`. Each runs the step, and raises if its result is wrong."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._dtype = steps, steps.request.dtype

    def _require_close(self, name: str, actual: Any, expected: Any) -> None:
        pairs = []
        for got, correct in zip(tensors_in(actual), tensors_in(expected), strict=True):
            # Float16 may lack the range for what these weights make of noise, which is no fault of
            # a kernel. So the reference underflows too, and what overflows does not count.
            stored = correct.to(got.dtype)
            counts = stored.isfinite()
            pairs.append((got[counts], stored[counts]))
        if fault := difference(name, pairs, self._dtype):
            raise FailedCheck(fault)

    def project(
        self,
        x: Tensor,
        matrices: Sequence[Projection],
        dtype: torch.dtype,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        out = self._steps.project(x, matrices, dtype, residual, scale)
        expected = blocks.projections(x.float(), matrices, self._dtype)
        self._require_close(
            "projection", out, expected if residual is None else residual + scale * expected
        )
        return out

    def project_gated(self, x: Tensor, matrices: Sequence[Projection], gate: str) -> Tensor:
        out = self._steps.project_gated(x, matrices, gate)
        gates, values = blocks.projections(x.float(), matrices, self._dtype).chunk(2, -1)
        self._require_close("gated projection", out, GATES[gate].function(gates) * values)
        return out

    def add_and_norm(
        self,
        hidden: Tensor,
        branch: Branch | None,
        after: Norm | None,
        scale: float,
        before: Norm | None,
    ) -> tuple[Tensor, Tensor]:
        out, expected = (
            self._steps.add_and_norm(hidden, branch, after, scale, before),
            hidden.float(),
        )
        if branch is not None:
            total, routing, shared, logit = branch
            if routing is not None:
                total = (total * routing.unsqueeze(-1)).sum(1)
            if shared is not None:
                total = total + (shared if logit is None else shared * logit.sigmoid())
            expected = norms.post_norm(expected, total, after, scale)
        normed = expected if before is None else norms.pre_norm(expected, before)
        self._require_close("norm", out, (expected, normed))
        return out

    def pick_experts(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        ids, routing = self._steps.pick_experts(logits, router)
        best = logits.argsort(dim=-1, descending=True, stable=True)[:, : router.top_k]
        weights = logits.softmax(-1).gather(1, best)
        if router.normalizes:
            weights = weights / weights.sum(-1, keepdim=True)
        if not ((ids == best) | weights.isnan()).all():
            raise FailedCheck("its router kernel picks other experts than the reference")
        self._require_close("router", routing, weights * router.scale)
        return ids, routing

    def run_experts(self, x: Tensor, experts: Mlp, ids: Tensor) -> Tensor:
        out, flat = self._steps.run_experts(x, experts, ids), ids.flatten()
        up, down = experts.up[0].weight, experts.down.weight
        assert isinstance(up, PackedWeight) and isinstance(down, PackedWeight)
        gates, values = matmul.experts(x.float(), up, flat, None).chunk(2, -1)
        inner = GATES[str(experts.gate)].function(gates) * values
        self._require_close("experts", out.flatten(0, 1), matmul.experts(inner, down, flat, None))
        return out

    def attend(
        self, qkv: Tensor, heads: Heads, scoring: Scoring, cached: Cached, place: Place
    ) -> Tensor:
        out, query = self._appending(
            self._steps.attend, qkv, heads, scoring, cached=cached, place=place
        )
        keys, values = (each[:, :, cached.first : cached.end] for each in cached[:2])
        mask = place.mask
        mask = mask if mask is None or mask.is_floating_point() else mask.bool()
        expected = attention.attention(query, keys, values, mask, bool(place.is_causal), scoring)
        self._require_close("attention", out, expected.view(out.shape))
        return out

    def rotary_append(self, qkv: Tensor, heads: Heads, cached: Cached, place: Place) -> Tensor:
        out, query = self._appending(
            self._steps.rotary_append, qkv, heads, cached=cached, place=place
        )
        self._require_close("rotary embedding", out, query.transpose(1, 2))
        return out

    def _appending(
        self, step: Kernel, qkv: Tensor, heads: Heads, *more: Any, cached: Cached, place: Place
    ) -> tuple[Tensor, Tensor]:
        """Run a step and check what it writes to the cache. Returns its result, and the queries."""
        expected = cached.keys.clone(), cached.values.clone()
        out, tokens = step(qkv, heads, *more, cached, place), qkv.shape[1]
        start = cached.end - tokens if cached.position is None else POSITION
        new = [each[:, :, start : start + tokens] for each in expected]
        query = attention.rotary_append(qkv, heads, place.cos, place.sin, *new)
        for actual, correct, written in zip(cached[:2], expected, new, strict=True):
            self._require_close("cache", actual[:, :, start : start + tokens], written)
            written.copy_(actual[:, :, start : start + tokens])
            if not torch.equal(actual.nan_to_num(), correct.nan_to_num()):
                raise FailedCheck("its cache kernel writes outside the new positions")
        return out, query
