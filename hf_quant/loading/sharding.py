"""Tensor and expert parallelism.

Transformers' parallel plans name float weights, and would cut all of a weight's packed tensors
along the same axis. So Transformers shards the float parameter on the meta device, and each packed
tensor's placement is derived from that parameter's.

A cut along the columns is a cut of each part's spread form (see `Part`), so a rank holds just what
its kernels read. A save folds that form back.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels.formats import PARTS, Layout, PackedWeight
from hf_quant_kernels.formats.parts import Axis, Part

from .. import host
from ..nn.module import frozen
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
        self._pieces = math.prod(
            self._mesh.size(dimension) * host.split_factor(placement)
            for dimension, placement in enumerate(self._placements)
            if self._axis(placement) == Axis.COLUMNS
        )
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
        pieces, fmt, unit = self._pieces, layout.format, layout.format.column_unit
        if pieces > 1 and layout.columns % (pieces * unit):
            fewer = "fewer ranks" if fmt.is_fixed else "a smaller group_size or fewer ranks"
            raise self._refusal(
                f"its {layout.columns} input columns do not make {pieces} pieces that are "
                f"multiples of {unit}, as {fmt} needs. Use {fewer}, or name the layer in "
                "modules_to_not_convert"
            )
        cuts = (each for each in self._placements if self._axis(each) == Axis.COLUMNS)
        if any(host.split_factor(each) > 1 for each in cuts) and _has_tail(layout):
            other = "compact_scales=False" if fmt.is_compact else "another format"
            raise self._refusal(
                f"{fmt} needs each rank's input columns to be adjacent. Give the layer {other}"
            )

    def gather(self, local: Tensor) -> Tensor:
        """The whole float weight. Quantizing that gives the bytes that one process would."""
        from torch.distributed.tensor import DTensor

        sharded = DTensor.from_local(
            local.contiguous(), self._mesh, self._placements, shape=self._shape, stride=self._stride
        )
        return host.whole_tensor(sharded)

    def reserve(self, layout: Layout, as_stored: bool = False) -> None:
        """Give the module sharded placeholders for a weight of this layout.

        With `as_stored` they have a checkpoint's shapes. The loader then gives each rank whole rows
        of a part that must be spread, and `cut_stored_rows` has to follow.
        """
        site, empty = self._site, PackedWeight.empty(layout, "meta")
        pairs = zip(PARTS, empty.tensors, strict=True)
        tensors = (
            None if tensor is None else self._distribute(part, tensor, layout, as_stored)
            for part, tensor in pairs
        )
        site.module.set_packed(site.attribute, PackedWeight.of(layout, tensors))
        *stack, rows, columns = self._local_shape
        site.slot.shard = replace(
            layout, rows=rows, columns=columns, experts=next(iter(stack), None)
        )

    def cut_stored_rows(self) -> None:
        """Keep only this rank's piece of each part that was loaded in whole rows."""
        module, slot = self._site.module, self._site.slot
        for part, name in zip(PARTS, slot.names, strict=True):
            if self._is_spread(part, slot.layout):
                whole = host.whole_tensor(getattr(module, name).detach())
                piece = frozen(self._distribute(part, whole, slot.layout))
                host.mark_initialized(piece)
                setattr(module, name, piece)

    def local_parts(self, weight: PackedWeight) -> list[Tensor | None]:
        pairs = zip(PARTS, weight.tensors, strict=True)
        return [
            None if tensor is None else self._distribute(part, tensor, weight.layout).to_local()
            for part, tensor in pairs
        ]

    def _is_spread(self, part: Part, layout: Layout) -> bool:
        return self._pieces > 1 and part.tail(layout.format) > 0

    def _distribute(
        self, part: Part, tensor: Tensor, layout: Layout, as_stored: bool = False
    ) -> Any:
        """A whole part as a DTensor, whose local tensor is contiguous and has its own memory."""
        from torch.distributed.tensor import Replicate, distribute_tensor

        keeps_rows_whole = as_stored and self._is_spread(part, layout)

        def place(placement: Any) -> Any:
            cut = self._axis(placement)
            axis = None if cut is None else part.axis_along(cut, layout.format)
            if axis is None or (cut == Axis.COLUMNS and keeps_rows_whole):
                return Replicate()
            options = (
                {"split_factor": placement.split_factor}
                if hasattr(placement, "split_factor")
                else {}
            )
            return type(placement)(tensor.dim() + axis, **options)

        whole = tensor if as_stored else part.spread(tensor, layout.format, self._pieces)
        placements = [place(each) for each in self._placements]
        sharded = distribute_tensor(whole, self._mesh, placements, src_data_rank=None)
        local = host.local_tensor(sharded)
        local.data = local.data.clone(memory_format=torch.contiguous_format)
        return sharded


def _has_tail(layout: Layout) -> bool:
    return any(part.tail(layout.format) for part in PARTS)
