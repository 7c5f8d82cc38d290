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
from hf_quant_kernels.formats.nvfp4 import E4M3, join_scales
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

    weights: str  # A family of hf_quant's, a key of FLOAT8, or a name that ends in its bits.
    group_size: int
    symmetric: bool = True
    scale_dtype: str = "float32"
    activations: str | None = None

    @property
    def bits(self) -> int:
        if self.weights in FAMILIES:
            return FAMILIES[self.weights].element.bits
        return 8 if self.weights in FLOAT8 else int(self.weights[-1])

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
    matrix_scale: Tensor | None = None  # NVFP4's float32 factor for all of the scales.
    column_scale: Tensor | None = None  # [columns]

    def pack(self, layout: Layout) -> PackedWeight:
        """The packed matrix, in its scheme's format. There must be no order or column scale."""
        fmt, padding = layout.format, (0, layout.groups - self.scales.shape[1])
        scales = as_bytes(pad(self.scales, padding))
        if self.matrix_scale is not None:
            scales = join_scales(scales, self.matrix_scale.reshape(1, 1).expand(layout.rows, 1))
        return PackedWeight(
            layout,
            pack_codes(self.codes ^ 0x80 if fmt.is_twos_complement else self.codes, layout),
            scales,
            None if self.zeros is None else as_bytes(pad(self.zeros.half(), padding)),
            None,
        )

    def decode(self, scheme: Scheme, out: Tensor) -> None:
        """Write the weights into `out`, a few rows at a time to keep temporaries small."""
        rows, columns = self.codes.shape
        order = adjacent_groups(columns, scheme.group_size) if self.order is None else self.order
        step = max(1, ELEMENTS_AT_ONCE // columns)
        for some in (slice(start, start + step) for start in range(0, rows, step)):
            values, scales = _values(self.codes[some], scheme), _scales(self.scales[some], scheme)
            if self.zeros is not None:
                values -= self.zeros[some].index_select(1, order)
            if self.matrix_scale is not None:
                scales = scales * self.matrix_scale.reshape(())
            torch.mul(values, scales.index_select(1, order), out=out[some])
        if self.column_scale is not None:
            out *= self.column_scale.float()


def _scales(scales: Tensor, scheme: Scheme) -> Tensor:
    if scheme.scale_dtype == "e8m0":
        return decode_e8m0(scales)
    return (scales.view(torch.float8_e4m3fn) if scheme.scale_dtype == E4M3 else scales).float()


def _values(codes: Tensor, scheme: Scheme) -> Tensor:
    if scheme.weights in FLOAT8:
        return codes.view(FLOAT8[scheme.weights]).float()
    if not scheme.weights.startswith("int"):
        return decode_float(codes, FAMILIES[scheme.weights].element)
    return codes.float().sub_(1 << (scheme.bits - 1) if scheme.symmetric else 0)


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
