"""A matrix as other tools describe it: a code for each weight, and a scale and zero for each group.

Integer codes and zeros are unsigned here, so a symmetric code stands for code - 2^(bits - 1).
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_quant_kernels.formats import PER_ROW, Format, Layout, PackedWeight
from hf_quant_kernels.formats.packing import unpack
from hf_quant_kernels.formats.weight import as_bytes, pack_codes


def groups_for(columns: int, group_size: int) -> int:
    return 1 if group_size == PER_ROW else -(-columns // group_size)


def from_codes(
    weights: str,
    group_size: int,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    activations: str | None = None,
) -> PackedWeight:
    """Pack uint8 codes [rows, columns], with their scales and zeros [rows, groups]."""
    if scales.shape[1] == 1 and scales.is_floating_point():
        group_size = PER_ROW  # One group is a whole row, and that form needs less padding.
    scale_dtype = dtype_name(scales.dtype) if scales.is_floating_point() else "e8m0"
    fmt = Format(weights, group_size, zeros is None, scale_dtype, activations=activations)
    layout = Layout(fmt, *codes.shape)
    padding = (0, layout.groups - scales.shape[1])
    return PackedWeight(
        layout,
        pack_codes(codes ^ 0x80 if fmt.is_twos_complement else codes, layout),
        as_bytes(pad(scales, padding)),
        None if zeros is None else as_bytes(pad(zeros.half(), padding)),
        None,
    )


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
