"""Cutting work into pieces, so that PyTorch code never holds a whole float copy of a weight."""

from collections.abc import Iterator

import torch
from torch import Tensor

# A CPU tile is 2 MiB as float32, so that the passes over it stay in cache.
CPU_TILE_WEIGHTS = 1 << 19
# On other devices, launches cost more than cache misses do.
DEVICE_TILE_WEIGHTS = 1 << 24


def row_slices(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Slices that cut a matrix's rows into tiles of a size that suits the device."""
    step = max(1, (CPU_TILE_WEIGHTS if device.type == "cpu" else DEVICE_TILE_WEIGHTS) // columns)
    return (slice(start, start + step) for start in range(0, rows, step))


def rows_by_expert(expert_ids: Tensor, experts: int) -> Iterator[tuple[int, Tensor]]:
    """Yield each expert in `expert_ids` with the positions that name it. Other ids are skipped."""
    ordered, order = expert_ids.sort(stable=True)
    ids, counts = ordered.unique_consecutive(return_counts=True)
    for expert, rows in zip(ids.tolist(), order.split(counts.tolist()), strict=True):
        if 0 <= expert < experts:
            yield expert, rows
