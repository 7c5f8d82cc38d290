"""Checking the operators' arguments, and viewing their tensors with one group in each row."""

import enum

import torch
from torch import Tensor

from hf_quant_kernels.checks import require_choice, require_one_device, require_tensors
from hf_quant_kernels.choose import require_backend
from hf_quant_kernels.formats.gradient_codec import BITS, param_count
from hf_quant_kernels.ops.gradient_codec import GradientCodec

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class QuantizationType(enum.IntEnum):
    Symmetric = 0
    Asymmetric = 1


def codec_for(num_bits: int, quant_type: int, backend: str) -> GradientCodec:
    require_choice("num_bits", num_bits, BITS)
    if not isinstance(quant_type, int) or isinstance(quant_type, bool) or quant_type not in (0, 1):
        raise ValueError(
            f"Invalid quant_type: {quant_type!r}. Choose Quantizer.Symmetric (0) or "
            "Quantizer.Asymmetric (1)."
        )
    require_backend(backend)
    return GradientCodec(num_bits, "symmetric" if quant_type == 0 else "asymmetric", backend)


def require_dtype(name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    require_tensors(**{name: tensor})
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}.")


def require_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or isinstance(count, bool) or count < 1:
            raise ValueError(f"{name} must be a positive integer, got {count!r}.")


def require_size(name: str, tensor: Tensor, size: int) -> None:
    if tensor.numel() != size:
        raise ValueError(f"{name} must hold {size} values, got shape {tuple(tensor.shape)}.")


def group_size(name: str, values: int, groups: int, bits: int = 8) -> int:
    """The size of each of `groups` equal groups. Raises unless each fills whole bytes."""
    if values == 0 or values % groups:
        raise ValueError(f"The {values} values of {name} do not divide into {groups} groups.")
    if values // groups * bits % 8:
        raise ValueError(
            f"At 4 bits a group must hold an even number of values. {name} has {groups} groups "
            f"of {values // groups}."
        )
    return values // groups


def float_rows(name: str, tensor: Tensor, groups: int, bits: int = 8) -> Tensor:
    require_counts(groups=groups)
    return tensor.reshape(groups, group_size(name, tensor.numel(), groups, bits))


def packed_rows(codec: GradientCodec, groups: int, **tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Check the codes and the parameters, and reshape each to one row for each group.

    Pass the two in that order, under the operator's own argument names, which the errors use.
    """
    (codes_name, codes), (params_name, params) = tensors.items()
    require_dtype(codes_name, codes, torch.int8)
    require_dtype(params_name, params, torch.float32)
    require_one_device(**tensors)
    group_size(codes_name, codes.numel() * 8 // codec.bits, groups, codec.bits)
    count = param_count(codec.mode)
    # A collective often leaves parameters flat, so accept that. If they are 2-D, check the width
    # too: [G, 2] asymmetric parameters have as many values as 2 * G symmetric ones.
    if params.numel() != groups * count or (params.dim() == 2 and params.shape[1] != count):
        raise ValueError(
            f"{groups} {codec.mode} groups need {params_name} of shape ({groups}, {count}), or "
            f"flat; got {tuple(params.shape)}."
        )
    return codes.reshape(groups, -1), params.reshape(groups, count)


def error_rows(error: Tensor, beta: float, like: Tensor, groups: int, size: int) -> Tensor:
    """Check LoCo's `error_feedback` and `err_beta`, and reshape the first to [groups, size]."""
    require_dtype("error_feedback", error, torch.float16)
    require_one_device(input_vals=like, error_feedback=error)
    require_size("error_feedback", error, groups * size)
    if not isinstance(beta, int | float) or isinstance(beta, bool) or not 0 <= beta <= 1:
        raise ValueError(f"err_beta must be a number from 0 to 1, got {beta!r}.")
    return error.reshape(groups, size)
