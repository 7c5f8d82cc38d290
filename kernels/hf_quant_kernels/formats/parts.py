"""The tensors that store a packed weight. Each is a *part*, and has one row in `PARTS`.

Whatever allocates, checks, names or shards a packed weight reads this table.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .table import PER_ROW, SCALE_DTYPES, Format


class Axis(enum.IntEnum):
    """An axis of a float weight [experts, rows, columns], counted from the end."""

    EXPERTS = -3
    ROWS = -2
    COLUMNS = -1


class Part(NamedTuple):
    """One stored tensor.

    Its shape is the stack's size if there is a stack, then the weight's rows if `has_rows`, then
    `width(layout)`. A width of 0 means that the format has no such tensor.

    The last `tail(format)` entries of a row belong to the row as a whole, so each piece of a cut
    along the columns needs them. The *spread* form of a part repeats them after each piece's share.
    It can be cut evenly, and every piece of it is the stored form of that piece of the weight.
    """

    name: str
    dtype: torch.dtype
    has_rows: bool
    width: Callable[[Any], int]
    # Whether the last axis holds one entry for each group, and so only one where a group is a row.
    is_per_group: bool = False
    tail: Callable[[Format], int] = lambda fmt: 0

    def shape(self, layout: Any, pieces: int = 1) -> tuple[int, ...] | None:
        """The stored shape, or that of the form that is spread for several pieces."""
        width = self.width(layout) + (pieces - 1) * self.tail(layout.format)
        leading = layout.shape[:-1] if self.has_rows else layout.shape[:-2]
        return (*leading, width) if width else None

    def axis_along(self, axis: int, fmt: Format) -> int | None:
        """Which of this tensor's axes, counted from the end, a cut along the weight's `axis` cuts.

        None means that every piece of the weight needs the whole tensor.
        """
        if axis == Axis.COLUMNS:
            return None if self.is_per_group and fmt.group_size == PER_ROW else -1
        if axis == Axis.ROWS:
            return -2 if self.has_rows else None
        return -3 if self.has_rows else -2

    def spread(self, tensor: Tensor, fmt: Format, pieces: int) -> Tensor:
        """The spread form for this many pieces, each of which must have as many groups."""
        tail = self.tail(fmt)
        if not tail or pieces == 1:
            return tensor
        shares = tensor[..., :-tail].unflatten(-1, (pieces, -1))
        tails = tensor[..., None, -tail:].expand(*shares.shape[:-1], tail)
        return torch.cat([shares, tails], -1).flatten(-2)

    def fold(self, tensor: Tensor, layout: Any) -> Tensor:
        """The stored form of a tensor that is spread. Any other tensor is returned as it is."""
        tail = self.tail(layout.format)
        if not tail or tensor.is_meta or not tensor.dim():
            return tensor
        pieces = 1 + (tensor.shape[-1] - self.width(layout)) // tail
        if pieces < 2 or layout.groups % pieces or tensor.shape != self.shape(layout, pieces):
            return tensor
        rows = tensor.unflatten(-1, (pieces, -1))
        shares, tails = rows[..., :-tail], rows[..., -tail:]
        if (tails != tails[..., :1, :]).any():
            return tensor
        return torch.cat([shares.flatten(-2), tails[..., 0, :]], -1)


def _scale_bytes(layout: Any) -> int:
    of_groups = layout.groups * SCALE_DTYPES[layout.format.scale_dtype].itemsize
    return of_groups + layout.format.row_scale_bytes


def _zero_bytes(layout: Any) -> int:
    if layout.format.symmetric:
        return 0
    return layout.groups * (1 if layout.format.is_compact else torch.float16.itemsize)


def _column_scale_bytes(layout: Any) -> int:
    return layout.columns * torch.float16.itemsize if layout.format.column_scale else 0


# In the order of `PackedWeight`'s fields.
PARTS = (
    Part("qweight", torch.int32, has_rows=True, width=lambda layout: layout.words),
    Part(
        "scales",
        torch.uint8,
        has_rows=True,
        width=_scale_bytes,
        is_per_group=True,
        tail=lambda fmt: fmt.row_scale_bytes,
    ),
    Part("zeros", torch.uint8, has_rows=True, width=_zero_bytes, is_per_group=True),
    Part("column_scale", torch.uint8, has_rows=False, width=_column_scale_bytes),
)
