"""One matrix as compressed-tensors stores it. The format's reader describes the tensors."""

import torch
from torch import Tensor

from hf_quant_kernels.formats import PER_ROW, Layout, PackedWeight, nvfp4
from hf_quant_kernels.formats.bitstream import join_stream
from hf_quant_kernels.formats.packing import unpack
from hf_quant_kernels.formats.weight import as_bytes

from ...plan.export.outline import PORTABLE, refuse, refuse_unshared_scales
from ...plan.export.schemes import Scheme
from ..codes import dtype_name, to_codes

GLOBAL_SCALE = "_global_scale"  # NVFP4's scales are divided by it.


def stored_parts(
    name: str, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The tensors, each under what its key adds to that of the float weight."""
    layout, fmt = weight.layout, weight.layout.format
    if fmt.is_fixed:
        return _standard_parts(name, weight)
    bits = fmt.element.bits
    codes, scales, zeros = to_codes(weight)
    if not torch.equal(scales.to(dtype).float(), scales):
        why = f"loaders would round its {fmt.scale_dtype} scales to {dtype_name(dtype)}"
        refuse(name, why, f"{PORTABLE}, in the dtype that you will serve")
    if zeros is not None and not torch.equal(zeros.round().clamp(0, (1 << bits) - 1), zeros):
        refuse(name, "its zero points are not whole codes", PORTABLE)
    parts = {"_scale": _regroup(scales.to(dtype), layout, scheme.group_size)}
    is_packed = scheme.storage == "pack-quantized"
    if fmt.element.is_float:
        parts[""] = codes.contiguous().view(torch.float8_e4m3fn)
    elif is_packed:
        parts |= {"_packed": join_stream(codes, bits), "_shape": torch.tensor(codes.shape)}
    else:
        parts[""] = _signed(codes, bits)
    if zeros is not None:
        zeros = _regroup(zeros.to(torch.uint8), layout, scheme.group_size)
        parts["_zero_point"] = join_stream(zeros.T, bits).T if is_packed else _signed(zeros, bits)
    return parts


def _regroup(numbers: Tensor, layout: Layout, group_size: int) -> Tensor:
    """Repeat each group's number for the smaller groups within it."""
    if group_size == PER_ROW:
        return numbers
    own_size = layout.columns if layout.format.group_size == PER_ROW else layout.format.group_size
    return numbers[:, torch.arange(0, layout.columns, group_size) // own_size]


def _signed(codes: Tensor, bits: int) -> Tensor:
    return (codes.short() - (1 << (bits - 1))).to(torch.int8)


def _standard_parts(name: str, weight: PackedWeight) -> dict[str, Tensor]:
    """MX and NVFP4 weights, whose scales are bytes."""
    layout, fmt = weight.layout, weight.layout.format
    bits, groups = fmt.element.bits, layout.columns // fmt.group_size
    stream = as_bytes(join_stream(unpack(weight.qweight, bits)[:, : layout.columns], bits))
    parts = {"_packed": stream[:, : layout.columns * bits // 8]}
    if not fmt.is_nvfp4:
        return parts | {"_scale": weight.scales[:, :groups]}
    scale_bytes, row_scales = nvfp4.split_scales(weight.scales)
    if (row_scales != row_scales[0]).any():
        refuse_unshared_scales(name)
    scales = scale_bytes[:, :groups].contiguous().view(torch.float8_e4m3fn)
    return parts | {"_scale": scales, GLOBAL_SCALE: row_scales[0].reciprocal()}
