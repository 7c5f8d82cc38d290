"""Quantizers for scales that the caller has chosen, as optimum-quanto defines them.

They compute in the operands' promoted dtype. Inductor would fuse 16-bit steps in float32 and change
some codes, so each is a custom op, which Inductor leaves alone. The body is plain PyTorch, so
tracing can run it to get the result's shape.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..checks import require_choice, require_one_device, require_tensors

CODE_DTYPES = (
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32),
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
)


def quantize_symmetric(base: Tensor, dtype: torch.dtype, axis: int | None, scale: Tensor) -> Tensor:
    """`base / scale`, rounded and saturated to `dtype`: an integer type or a float8.

    With `axis=None` the scale has no dimensions. With the first or last axis it has the rank of
    `base` and one value for each index of that axis.
    """
    require_tensors(base=base, scale=scale)
    require_choice("dtype", dtype, CODE_DTYPES)
    return _symmetric_op(base, dtype, axis, scale)


def quantize_affine(
    base: Tensor, bits: int, axis: int, group_size: int | None, scale: Tensor, shift: Tensor
) -> Tensor:
    """Unpacked uint8 codes of `bits` bits, in grouped shape. `axis` is 0 or -1.

    A floating shift gives `round((base + shift) / scale)`, an integer one
    `round(base / scale) + shift`. Groups are the rows of [groups, group_size] for axis 0 and the
    columns of [group_size, groups] for axis -1. `group_size=None` keeps the shape of `base`.
    """
    require_tensors(base=base, scale=scale, shift=shift)
    _check_affine_axis(axis)
    return _affine_op(base, bits, axis, group_size, scale, shift)


def _symmetric(base: Tensor, dtype: torch.dtype, axis: int | None, scale: Tensor) -> Tensor:
    require_tensors(base=base, scale=scale)
    require_choice("dtype", dtype, CODE_DTYPES)
    if axis is None and scale.dim() > 0:
        raise ValueError(f"With axis=None, scale must have shape (), got {tuple(scale.shape)}.")
    if axis is not None:
        _check_symmetric_axis(base, axis, scale)
    _check_parameter("scale", scale, base, axis or 0)
    values = base / scale
    if not dtype.is_floating_point:
        convert = _to_integers if dtype.itemsize == 1 else _to_wide_integers
        return convert(values.round(), torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype).contiguous()


def _affine(
    base: Tensor, bits: int, axis: int, group_size: int | None, scale: Tensor, shift: Tensor
) -> Tensor:
    require_tensors(base=base, scale=scale, shift=shift)
    _check_affine_axis(axis)
    if not 1 <= bits <= 8:
        raise ValueError(f"bits must be 1 to 8, got {bits}.")
    if group_size is not None:
        base = _group(base, axis, group_size)
    _check_parameter("scale", scale, base, axis)
    _check_parameter("shift", shift, base, axis)
    if shift.is_floating_point():
        values = ((base + shift) / scale).round()
    else:
        values = (base / scale).round() + shift
    return _to_integers(values, 0, 2**bits - 1, torch.uint8)


def _to_integers(values: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    # Devices differ on what a NaN casts to, and a zero group with a zero scale makes one.
    return values.nan_to_num(0).clamp(low, high).to(dtype).contiguous()


def _to_wide_integers(values: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    """A float may not hold `high`, and a clamp to its neighbour above would wrap round."""
    values = values.to(torch.promote_types(values.dtype, torch.float32)).nan_to_num(0)
    is_over = values >= float(high + 1)
    codes = values.clamp(min=float(low)).masked_fill(is_over, 0).long()
    return codes.masked_fill(is_over, high).to(dtype).contiguous()


def _group(base: Tensor, axis: int, group_size: int) -> Tensor:
    shape = tuple(base.shape)
    if not shape:
        raise ValueError("A base of shape () cannot be grouped.")
    run = math.prod(shape[1:] if axis == 0 else shape[:-1])
    if group_size < 1 or run % group_size:
        raise ValueError(
            f"group_size must be a positive divisor of {run}, the number of values at each index "
            f"of axis {axis} in shape {shape}, got {group_size}."
        )
    groups = shape[axis] * (run // group_size)
    if axis == 0:
        return base.reshape(groups, group_size)
    stacked = base.reshape(run // group_size, group_size, shape[axis])
    return stacked.permute(1, 2, 0).reshape(group_size, groups)


def _check_symmetric_axis(base: Tensor, axis: int, scale: Tensor) -> None:
    shape = tuple(base.shape)
    if len(shape) < 2:
        raise ValueError(f"A base of shape {shape} takes axis=None, got axis={axis}.")
    if axis not in (0, -1, len(shape) - 1):
        raise ValueError(f"axis must be the first or the last of shape {shape}, got {axis}.")
    if shape[axis] == 1:
        raise ValueError(f"Axis {axis} of shape {shape} has size 1: use axis=None.")
    if scale.dim() != len(shape):
        raise ValueError(f"scale must have the rank of base {shape}, got {tuple(scale.shape)}.")


def _check_affine_axis(axis: int) -> None:
    if axis not in (0, -1):
        raise ValueError(f"axis must be 0 or -1, got {axis!r}.")


def _check_parameter(name: str, parameter: Tensor, base: Tensor, axis: int) -> None:
    """Allow one value, or one for each index of `axis`. Other shapes could broadcast unnoticed."""
    if parameter.dim() == 0 and parameter.is_cpu:
        return  # PyTorch takes this as a number, on any device
    require_one_device(base=base, **{name: parameter})
    shape = tuple(size if dim == axis % base.dim() else 1 for dim, size in enumerate(base.shape))
    missing = base.dim() - parameter.dim()
    if missing < 0 or (parameter.numel() != 1 and (1,) * missing + tuple(parameter.shape) != shape):
        raise ValueError(
            f"Expected {name} of shape {shape}, along axis {axis} of {tuple(base.shape)}, got "
            f"{tuple(parameter.shape)}."
        )


def _mark_as_codes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """float8 codes have no gradient, just as integer ones have none."""
    ctx.mark_non_differentiable(output)


_symmetric_op = torch.library.custom_op("hf_quant::quantize_symmetric", _symmetric, mutates_args=())
_symmetric_op.register_fake(_symmetric)
_symmetric_op.register_autograd(lambda ctx, grad: (None,) * 4, setup_context=_mark_as_codes)

_affine_op = torch.library.custom_op("hf_quant::quantize_affine", _affine, mutates_args=())
_affine_op.register_fake(_affine)
