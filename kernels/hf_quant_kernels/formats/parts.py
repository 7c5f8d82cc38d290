"""The tensors that store a packed weight. Each is a *part*, and has one row in `PARTS`.

Whatever allocates, checks, names or shards a packed weight reads this table.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .compact import ROW_SCALE_BYTES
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
    """

    name: str
    dtype: torch.dtype
    has_rows: bool
    width: Callable[[Any], int]
    # Whether the last axis holds one entry for each group, and so only one where a group is a row.
    is_per_group: bool = False

    def shape(self, layout: Any) -> tuple[int, ...] | None:
        width = self.width(layout)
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


def _scale_bytes(layout: Any) -> int:
    of_groups = layout.groups * SCALE_DTYPES[layout.format.scale_dtype].itemsize
    return of_groups + (ROW_SCALE_BYTES if layout.format.is_compact else 0)


def _zero_bytes(layout: Any) -> int:
    if layout.format.symmetric:
        return 0
    return layout.groups * (1 if layout.format.is_compact else torch.float16.itemsize)


def _column_scale_bytes(layout: Any) -> int:
    return layout.columns * torch.float16.itemsize if layout.format.column_scale else 0


# In the order of `PackedWeight`'s fields.
PARTS = (
    Part("qweight", torch.int32, has_rows=True, width=lambda layout: layout.words),
    Part("scales", torch.uint8, has_rows=True, width=_scale_bytes, is_per_group=True),
    Part("zeros", torch.uint8, has_rows=True, width=_zero_bytes, is_per_group=True),
    Part("column_scale", torch.uint8, has_rows=False, width=_column_scale_bytes),
)
