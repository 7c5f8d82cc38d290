"""Tier 2: an MLP or MoE block that runs as one operation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels.blocks import Mlp, Moe
from hf_quant_kernels.ops.block_checks import require
from hf_quant_kernels.ops.blocks import FusedFeedForward

from .. import host
from .classes import FusedModule
from .feed_forward import moe_kind, read_feed_forward
from .preparing import may_fuse, prepared, require_agreement
from .reading import IN_TRAINING, ModuleReader


class FusedBlock(FusedModule):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or len(args) != 1:
            return super().forward(*args, **kwargs)
        (x,) = args
        fused = self.prepare(x) if isinstance(x, Tensor) and x.dim() > 1 and may_fuse(x) else ""
        if isinstance(fused, str):
            return super().forward(x)
        run, router = fused
        if router is None:
            return run(x)
        return run(x), getattr(self, router)(x.reshape(-1, x.shape[-1]))[1]

    def prepare(self, x: Tensor) -> tuple[FusedFeedForward, str | None] | str:
        """The fused block and the name of any router whose scores are returned; or why not."""
        # `training` is not read through the watch. The watch would then hold this module's
        # attributes, which hold the watch, and that cycle would make weights outlive `del model`.
        if self.training:
            return IN_TRAINING

        def build(block: Mlp | Moe, backend: str) -> tuple[FusedFeedForward, str | None]:
            run, kind = FusedFeedForward(block, x, backend), moe_kind(self)
            router = kind.router if kind and kind.returns_scores else None

            def both_results(noise: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
                example = noise(1, 5, x.shape[-1])
                ordinary = self.ordinary_class.forward(self, example)
                return run(example), ordinary[0] if router else ordinary

            require_agreement(self.ordinary_class, block, x, both_results)
            return run, router

        return prepared(self, x, self._describe, build)

    def _describe(self, reader: ModuleReader) -> Mlp | Moe:
        # Accelerate may bring the whole block's weights in for each call, which must not be kept.
        require(not host.is_offloaded_module(self), "it is offloaded")
        reader.attribute(self.ordinary_class, "forward")
        return read_feed_forward(reader, self)
