"""Float copies of the positions that remain of a block when a crop cuts through it.

Those positions are decoded, and later encoded again beside new ones. A cache that is cropped back
to one prefix for each request would add that rounding every time, so later crops take the positions
from the first copy.
"""

from typing import NamedTuple

from torch import Tensor

from hf_quant_kernels.blocks import CacheSpan


class Remnant(NamedTuple):
    """Float keys and values, from position `start` of the whole sequence."""

    start: int
    keys: Tensor
    values: Tensor

    @property
    def end(self) -> int:
        return self.start + self.keys.shape[2]

    def between(self, start: int, end: int) -> "Remnant":
        """A view of those of these positions that it has, which may be none."""
        start = max(start, self.start)
        part = slice(start - self.start, max(end, start) - self.start)
        return Remnant(start, self.keys[:, :, part], self.values[:, :, part])

    def with_rows(self, rows: Tensor) -> "Remnant":
        rows = rows.to(self.keys.device)
        return Remnant(self.start, self.keys[rows], self.values[rows])


def before(remnants: tuple[Remnant, ...], end: int) -> tuple[Remnant, ...]:
    return tuple(each.between(0, end) for each in remnants if each.start < end)


def restore(span: CacheSpan, end: int, remnants: tuple[Remnant, ...]) -> tuple[Remnant, ...]:
    """Overwrite the span's newly decoded floats, which stop at `end`, with any earlier copy.

    Returns the remnants to keep. To bound their memory, those are only this one and the earliest,
    which belongs to the prefix that most requests share.
    """
    decoded = Remnant(end - span.keys.shape[2], span.keys, span.values)
    for each in remnants:
        source, target = each.between(decoded.start, end), decoded.between(each.start, each.end)
        target.keys.copy_(source.keys)
        target.values.copy_(source.values)
    own = Remnant(decoded.start, span.keys.clone(), span.values.clone())
    return (*before(remnants, own.start)[:1], own)
