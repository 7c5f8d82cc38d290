"""The scheme under which a weight is written: its format, as compressed-tensors describes it."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hf_quant_kernels.formats import PER_ROW, Format, Layout

# The group sizes that both servers have kernels for, besides a whole row.
SERVED_GROUP_SIZES = (128, 64, 32)
SMALLEST_GROUP = 16
FLOAT_STORAGE = {
    "fp8_e4m3": "float-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp6_e2m3": "mxfp6-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}


class Scheme(NamedTuple):
    weights: str
    group_size: int
    symmetric: bool
    activations: str | None
    storage: str  # This is the library's name for the way that the codes are stored.

    @property
    def format(self) -> Format:
        """The nearest format of ours, which answers questions about the codes."""
        return Format.of(
            self.weights, self.group_size, self.symmetric, activations=self.activations
        )


def schemes_for(
    layouts: Sequence[Layout], are_experts: bool, other_sizes: Collection[int] = ()
) -> list[Scheme]:
    """The schemes of weights that are fused. `other_sizes` are the model's group sizes.

    A scale that is repeated describes the same weights in smaller groups. That is how rows come to
    be whole groups, and how fused weights that differ only in their groups come to agree.
    """
    sizes = [_written_size([each], other_sizes) for each in layouts]
    shared = _written_size(layouts, other_sizes)
    is_alike = len({_scheme(each.format, PER_ROW, are_experts)[:4] for each in layouts}) == 1
    if is_alike and all(is_whole(each.columns, shared) for each in layouts):
        sizes = [shared] * len(layouts)
    pairs = zip(layouts, sizes, strict=True)
    return [_scheme(layout.format, size, are_experts) for layout, size in pairs]


def is_whole(columns: int, group_size: int) -> bool:
    return group_size == PER_ROW or columns % group_size == 0


def _written_size(layouts: Sequence[Layout], other_sizes: Collection[int]) -> int:
    fmt, columns = layouts[0].format, {each.columns for each in layouts}
    sizes = {each.format.group_size for each in layouts} - {PER_ROW}
    if fmt.element.is_float:
        return fmt.group_size
    if not sizes:
        # A row that is exactly one group can share the scheme of the layers with groups.
        is_one_group = len(columns) == 1 and min(columns) in other_sizes and not fmt.is_w8a8
        return min(columns) if is_one_group else PER_ROW
    common = math.gcd(*sizes, *columns)
    if common in sizes:
        return common
    fitting = (size for size in (*SERVED_GROUP_SIZES, SMALLEST_GROUP) if common % size == 0)
    return next(fitting, min(sizes))


def _scheme(fmt: Format, group_size: int, is_experts: bool) -> Scheme:
    # The kernels for W8A8, and for experts with integer activations, take a byte for each weight.
    is_bytewise = (fmt.is_w8a8 and group_size == PER_ROW) or (fmt.activations and is_experts)
    storage = FLOAT_STORAGE.get(fmt.weights, "int-quantized" if is_bytewise else "pack-quantized")
    return Scheme(fmt.weights, group_size, fmt.symmetric, fmt.activations, storage)
