"""Moving packed weights through Transformers' weight conversions, which take floats.

Conversions that stack, split or reorder weights mostly move whole rows, and a row carries its own
codes and scales. So they are run on narrow stand-ins whose elements are numbered, and the numbers
say where each row went.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hf_quant_kernels.formats import PackedWeight

WIDTH = 7  # The width is a prime, so that no conversion can regroup the columns unnoticed.


def stand_in(shape: Sequence[int], first_row: int = 0) -> Tensor:
    """A stand-in for a weight of shape [..., rows, columns], numbered from `first_row` on."""
    count = math.prod(shape[:-1])
    return torch.arange(first_row * WIDTH, (first_row + count) * WIDTH).view(*shape[:-1], WIDTH)


def row_numbers(moved: Tensor) -> Tensor | None:
    """Which rows a converted stand-in holds; None unless they are all whole."""
    if moved.dtype != torch.int64 or moved.shape[-1] != WIDTH:
        return None
    rows = moved[..., 0] // WIDTH
    return rows if torch.equal(moved, rows[..., None] * WIDTH + torch.arange(WIDTH)) else None


def take_rows(weights: Sequence[PackedWeight], rows: Tensor) -> PackedWeight:
    """The matrix or stack of these rows, which are numbered through all of `weights`.

    The weights share a format that has no column scale.
    """

    def take(tensors: Sequence[Tensor | None]) -> Tensor | None:
        parts = [part.flatten(0, -2) for part in tensors if part is not None]
        return (torch.cat(parts) if len(parts) > 1 else parts[0])[rows] if parts else None

    experts = len(rows) if rows.dim() == 2 else None
    layout = replace(weights[0].layout, rows=rows.shape[-1], experts=experts)
    parts = zip(*(each.tensors for each in weights), strict=True)
    return PackedWeight.of(layout, map(take, parts))
