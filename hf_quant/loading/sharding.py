"""Tensor and expert parallelism.

Transformers' parallel plans name float weights, and would cut all of a weight's packed tensors
along the same axis. So Transformers shards the float parameter on the meta device, and each packed
tensor's placement is derived from that parameter's.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels.formats import PARTS, Layout, PackedWeight
from hf_quant_kernels.formats.parts import Part

from ..nn.sites import Site


class Sharding:
    """How one weight is split across ranks."""

    def __init__(self, site: Site) -> None:
        weight: Any = site.float_parameter
        self._site, self._mesh, self._placements = site, weight.device_mesh, weight.placements
        self._shape, self._stride = weight.shape, weight.stride()
        if site.kind.op == "embedding":
            raise self._refusal(
                "packed embeddings cannot be split. Leave out embeddings= and lm_head="
            )
        if site.orientation.merged_experts:
            raise self._refusal("its experts share one axis with their rows")
        self._local_shape = site.orientation.to_matrices(weight.to_local()).shape
        self._check_columns(site.slot.layout)

    @staticmethod
    def applies_to(site: Site) -> bool:
        return hasattr(site.float_parameter, "device_mesh")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"hf_quant cannot split {self._site.name} across ranks: {reason}.")

    def _axis(self, placement: Any) -> int | None:
        """The axis of [experts, rows, columns], counted from the end, that a placement cuts."""
        if not hasattr(placement, "dim"):
            return None
        axis = placement.dim % len(self._shape) - len(self._shape)
        return {-1: -2, -2: -1}.get(axis, axis) if self._site.orientation.transposed else axis

    def _check_columns(self, layout: Layout) -> None:
        pieces = math.prod(
            self._mesh.size(dimension) * int(getattr(placement, "split_factor", 1))
            for dimension, placement in enumerate(self._placements)
            if self._axis(placement) == -1
        )
        unit = layout.format.column_unit
        if pieces > 1 and layout.columns % (pieces * unit):
            raise self._refusal(
                f"its {layout.columns} input columns do not make {pieces} pieces that are "
                f"multiples of {unit}, as {layout.format} needs. Use a smaller group_size or fewer "
                "ranks, or name the layer in modules_to_not_convert"
            )

    def gather(self, local: Tensor) -> Tensor:
        """The whole float weight. Quantizing that gives the bytes that one process would."""
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(
            local.contiguous(), self._mesh, self._placements, shape=self._shape, stride=self._stride
        ).full_tensor()

    def reserve(self, layout: Layout) -> None:
        """Give the module sharded placeholders for a weight of this layout."""
        site = self._site
        site.module.set_packed(site.attribute, self._distribute(PackedWeight.empty(layout, "meta")))
        *stack, rows, columns = self._local_shape
        site.slot.shard = replace(
            layout, rows=rows, columns=columns, experts=next(iter(stack), None)
        )

    def local_parts(self, weight: PackedWeight) -> list[Tensor | None]:
        parts: Any = self._distribute(weight).tensors
        return [
            None if part is None else part.to_local().clone(memory_format=torch.contiguous_format)
            for part in parts
        ]

    def _distribute(self, weight: PackedWeight) -> PackedWeight:
        from torch.distributed.tensor import Replicate, distribute_tensor

        def place(part: Part, tensor: Tensor, placement: Any) -> Any:
            cut = self._axis(placement)
            axis = None if cut is None else part.axis_along(cut, weight.layout.format)
            if axis is None:
                return Replicate()
            options = (
                {"split_factor": placement.split_factor}
                if hasattr(placement, "split_factor")
                else {}
            )
            return type(placement)(tensor.dim() + axis, **options)

        def distribute(part: Part, tensor: Tensor) -> Tensor:
            placements = [place(part, tensor, each) for each in self._placements]
            return distribute_tensor(tensor, self._mesh, placements, src_data_rank=None)

        pairs = zip(PARTS, weight.tensors, strict=True)
        tensors = (None if tensor is None else distribute(part, tensor) for part, tensor in pairs)
        return PackedWeight.of(weight.layout, tensors)
