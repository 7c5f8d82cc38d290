"""A low-rank update to a packed weight, such as a LoRA. It is applied without forming a matrix."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class LowRank(NamedTuple):
    """`scale * up @ down`, to be added to a matrix [N, K] or to each of a stack [E, N, K]."""

    down: Tensor  # [rank, K] or [E, rank, K]
    up: Tensor  # [N, rank] or [E, N, rank]
    scale: float

    def linear(self, x: Tensor) -> Tensor:
        return x.to(self.down.dtype) @ self.down.mT * self.scale @ self.up.mT

    def experts(self, x: Tensor, ids: Tensor) -> Tensor:
        """The update's product for x [T, K] and ids [T] or [T, k]. An unknown id gives zeros."""
        count, _, columns = self.down.shape
        flat = ids.flatten().to(x.device, torch.int64)
        is_known = (flat >= 0) & (flat < count)
        places, owners, height = _blocks(flat.clamp(0, count - 1), count)
        tokens = torch.arange(len(flat), device=x.device) // ids.shape[1:].numel()
        # Padding reads a row of zeros, so that no token reaches another expert's gradient.
        inputs = flat.new_full((len(owners) * height,), len(x))
        inputs = inputs.scatter(0, places, torch.where(is_known, tokens, len(x)))
        padded = torch.nn.functional.pad(x.to(self.down.dtype), (0, 0, 0, 1))
        blocks = padded.index_select(0, inputs).view(len(owners), height, columns)
        down, up = self.down.index_select(0, owners), self.up.index_select(0, owners)
        out = blocks @ down.mT * self.scale @ up.mT
        return out.flatten(0, 1).index_select(0, places).unflatten(0, ids.shape)


# Updates by the name of their weight. They are passed to `forward` and not kept on the module, so
# that threads can share the module.
Updates = Mapping[str, Sequence[LowRank]]


def _blocks(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, int]:
    """Arrange rows in blocks of one height, each with a single expert, for one batched product.

    Returns each row's place, each block's expert and the height. No size depends on the ids, so
    a GPU is never waited for; padding adds at most half as many rows again.
    """
    rows = torch.arange(len(ids), device=ids.device)
    height = len(ids) // (2 * experts)
    if height < 2:
        return rows, ids, 1
    counts = ids.new_zeros(experts).scatter_add(0, ids, torch.ones_like(ids))
    blocks = (counts + height - 1) // height
    ends = blocks.cumsum(0)
    shifts = (ends - blocks) * height - (counts.cumsum(0) - counts)
    ordered, order = ids.sort(stable=True)
    places = torch.empty_like(ids).scatter(0, order, rows + shifts[ordered])
    every_block = torch.arange(len(ids) // height + experts, device=ids.device)
    owners = torch.searchsorted(ends, every_block, right=True).clamp(max=experts - 1)
    return places, owners, height
