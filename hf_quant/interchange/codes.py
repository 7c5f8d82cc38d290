"""A matrix as other tools describe it: a code for each weight, and a scale and zero for each group.

Integer codes and zeros are unsigned here, so a symmetric code stands for code - 2^(bits - 1).
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_quant_kernels.formats import FAMILIES, PER_ROW, Format, Layout, PackedWeight
from hf_quant_kernels.formats.elements import decode_float
from hf_quant_kernels.formats.microscaling import decode_e8m0
from hf_quant_kernels.formats.packing import unpack
from hf_quant_kernels.formats.weight import as_bytes, pack_codes

FLOAT8 = {
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e4m3fnuz": torch.float8_e4m3fnuz,
    "fp8_e5m2": torch.float8_e5m2,
    "fp8_e5m2fnuz": torch.float8_e5m2fnuz,
}
FLOAT_SCALES = ("float16", "bfloat16", "float32")
ELEMENTS_AT_ONCE = 1 << 20


def groups_for(columns: int, group_size: int) -> int:
    return 1 if group_size == PER_ROW else -(-columns // group_size)


def adjacent_groups(columns: int, group_size: int) -> Tensor:
    """Each column's group, where they are in order."""
    return torch.arange(columns) // (columns if group_size == PER_ROW else group_size)


class Scheme(NamedTuple):
    """How another tool stores a weight. It is like a `Format`, but hf_quant may not have it."""

    weights: str  # A family of hf_quant's, "int" and any number of bits, or a key of FLOAT8.
    group_size: int
    symmetric: bool = True
    scale_dtype: str = "float32"
    activations: str | None = None

    def format(self, columns: int) -> Format:
        """The format that holds the same numbers. Raises `ValueError` if there is none."""
        if self.weights not in FAMILIES:
            raise ValueError(f"hf_quant has no {self.weights} format")
        # One group is a whole row, and that form needs less padding.
        if self.scale_dtype in FLOAT_SCALES and groups_for(columns, self.group_size) == 1:
            return Format(self.weights, PER_ROW, *self[2:4], activations=self.activations)
        return Format(*self[:4], activations=self.activations)


class Codes(NamedTuple):
    """The numbers of one matrix."""

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # [rows, groups], as floats or as the bytes of the scheme's `scale_dtype`
    zeros: Tensor | None = None  # [rows, groups]
    order: Tensor | None = None  # Each column's group, unless a group's columns are adjacent.

    def pack(self, layout: Layout) -> PackedWeight:
        """The packed matrix, in the layout of its scheme's format. `order` must be None."""
        fmt, padding = layout.format, (0, layout.groups - self.scales.shape[1])
        return PackedWeight(
            layout,
            pack_codes(self.codes ^ 0x80 if fmt.is_twos_complement else self.codes, layout),
            as_bytes(pad(self.scales, padding)),
            None if self.zeros is None else as_bytes(pad(self.zeros.half(), padding)),
            None,
        )

    def decode(self, scheme: Scheme, out: Tensor) -> None:
        """Write the weights into `out`, a few rows at a time so that temporaries stay small."""
        rows, columns = self.codes.shape
        order = adjacent_groups(columns, scheme.group_size) if self.order is None else self.order
        step = max(1, ELEMENTS_AT_ONCE // columns)
        for some in (slice(start, start + step) for start in range(0, rows, step)):
            values, scales = _values(self.codes[some], scheme), self.scales[some]
            if self.zeros is not None:
                values -= self.zeros[some].index_select(1, order)
            scales = decode_e8m0(scales) if scheme.scale_dtype == "e8m0" else scales.float()
            torch.mul(values, scales.index_select(1, order), out=out[some])


def _values(codes: Tensor, scheme: Scheme) -> Tensor:
    if scheme.weights in FLOAT8:
        return codes.view(FLOAT8[scheme.weights]).float()
    if not scheme.weights.startswith("int"):
        return decode_float(codes, FAMILIES[scheme.weights].element)
    bits = int(scheme.weights.removeprefix("int"))
    return codes.float().sub_(1 << (bits - 1) if scheme.symmetric else 0)


def to_codes(weight: PackedWeight) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, and the scales and zeros in float32, without their padding."""
    layout, fmt = weight.layout, weight.layout.format
    codes = unpack(weight.qweight, fmt.element.bits)[..., : layout.columns]
    groups, zeros = groups_for(layout.columns, fmt.group_size), weight.float_zeros()
    return (
        codes ^ 0x80 if fmt.is_twos_complement else codes,
        weight.float_scales()[..., :groups],
        None if zeros is None else zeros[..., :groups],
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
