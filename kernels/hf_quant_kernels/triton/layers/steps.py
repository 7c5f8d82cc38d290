"""The steps of a fused layer. They only allocate and launch, so they can be recorded."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...blocks import DecoderLayer, Mlp, Moe, Norm, Router
from ...formats import Layout, PackedWeight
from ...implementation import Kernel, NotFusable, Request, require
from ..code import tile_for
from ..device import residuals
from ..launch import shared_launcher
from ..operations import expert_parts
from ..tiles import Card, plan_for
from ..variants import BlockSettings
from . import attention
from .code import NormCode, weight_of
from .products import Products

# One program holds a whole row, of the hidden state or of a router's logits.
WIDEST_ROW, MOST_EXPERTS = 16384, 1024


class Branch(NamedTuple):
    """A residual branch's float32 result, before the sums that make it up."""

    parts: Tensor  # [rows, width], or [rows, experts of a token, width]
    routing: Tensor | None = None  # the weight of each of those experts
    shared: Tensor | None = None  # a shared expert's result
    shared_logit: Tensor | None = None  # its weight is the sigmoid of this


class Steps:
    """The steps for the request's device and dtype, and at most its rows.

    `_CheckedSteps` in `checking.py` states in plain PyTorch what each must compute.
    """

    def __init__(self, request: Request, card: Card) -> None:
        self.request, self._card, self._products = request, card, Products(request, card)
        self.project, self.project_gated = self._products.joined, self._products.gated
        self.attend = functools.partial(attention.attend, request, card)
        self.rotary_append = functools.partial(attention.rotary_append, request)

    def add_and_norm(
        self,
        hidden: Tensor,
        branch: Branch | None,
        after: Norm | None,
        scale: float,
        before: Norm | None,
    ) -> tuple[Tensor, Tensor]:
        """The float32 hidden state after a branch, and the next's input in the model's dtype."""
        (rows, width), block = hidden.shape, tile_for(hidden.shape[1])
        summed = hidden.new_empty((rows, width), dtype=torch.float32)
        normed = hidden.new_empty((rows, width), dtype=self.request.dtype)
        shared_launcher(
            residuals.add_and_norm,
            self.request.device,
            warps=min(max(block // 512, 1), 16),
            WIDTH=width,
            BLOCK=block,
            PARTS=0 if branch is None else branch.parts.numel() // hidden.numel(),
            SCALE=float(scale),
            AFTER=NormCode.of(after),
            BEFORE=NormCode.of(before),
        )(
            (rows, 1),
            hidden,
            *(branch or [None] * 4),
            weight_of(after),
            weight_of(before),
            summed,
            normed,
        )
        return summed, normed

    def pick_experts(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        (rows, experts), top_k = logits.shape, router.top_k
        ids, routing = (
            logits.new_empty((rows, top_k), dtype=torch.int64),
            logits.new_empty((rows, top_k)),
        )
        shared_launcher(
            residuals.pick_experts,
            self.request.device,
            warps=1,
            EXPERTS=experts,
            BLOCK=tile_for(experts),
            TOP_K=top_k,
            SLOTS=tile_for(top_k),
            NORMALIZES=router.normalizes,
            SCALE=float(router.scale),
        )((rows, 1), logits, ids, routing)
        return ids, routing

    def run_experts(self, x: Tensor, experts: Mlp, ids: Tensor) -> Tensor:
        """Float32 [rows, experts of a token, width]."""
        up, down = experts.up[0].weight, experts.down.weight
        assert isinstance(up, PackedWeight) and isinstance(down, PackedWeight)
        settings = BlockSettings(down.layout.key, str(experts.gate))
        kernel = _experts_kernel(self.request, self._card, ids.numel(), up.layout, settings)
        return kernel(x, up, down, ids)

    def require_kernels(self, layer: DecoderLayer) -> None:
        """Raise NotFusable for a layer that has a part which these steps cannot run."""
        largest, mlp = attention.LARGEST_HEAD, layer.mlp
        require(layer.heads.size <= largest, f"its heads have more than {largest} channels")
        require(layer.output.shape[0] <= WIDEST_ROW, f"it is wider than {WIDEST_ROW}")
        matrices, dense = [*layer.qkv, layer.output], mlp.shared if isinstance(mlp, Moe) else mlp
        if isinstance(mlp, Moe):
            _require_plain_experts(mlp)
            matrices += filter(None, (mlp.router.projection, mlp.shared_gate))
        if dense is not None:
            require(isinstance(dense.gate, str), "no GPU kernel has its MLP's gate")
            matrices += (*dense.up, dense.down)
        for matrix in matrices:
            self._products.require_kernel(matrix)


def _require_plain_experts(moe: Moe) -> None:
    router, experts = moe.router, moe.experts
    is_plain = not router.uses_sigmoid and router.choice_bias is None and router.groups == 1
    require(is_plain, "only a router that takes the best of a softmax has a GPU kernel")
    require(router.projection.shape[0] <= MOST_EXPERTS, f"it has more than {MOST_EXPERTS} experts")
    require(
        isinstance(experts.gate, str) and len(experts.up) == 1,
        "no GPU kernel has its experts' gate",
    )
    for weight, bias in (*experts.up, experts.down):
        if not isinstance(weight, PackedWeight):
            raise NotFusable("its experts are not quantized")
        require(not weight.layout.format.activations, "its activations are quantized")
        require(bias is None, "its experts have biases")


@functools.cache
def _experts_kernel(
    request: Request, card: Card, assignments: int, up: Layout, settings: BlockSettings
) -> Kernel:
    request = replace(request, op="experts", rows=1 << (assignments - 1).bit_length(), layout=up)
    return expert_parts(request, plan_for(request, card), settings, card)
