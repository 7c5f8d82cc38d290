"""Products with a packed weight: a Linear layer, or one projection of a stack of experts."""

from typing import Any

import torch
from torch import Tensor

from ..choose import find, find_helper, find_kernel, remember_repeat, repeats
from ..formats import FAMILIES, Layout, PackedWeight
from ..formats.table import MX_FAMILIES
from ..implementation import BackendError
from .tracing import autocast_dtype, is_plain_call, is_recording, is_traced, op_without_gradient


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    backend: str = "auto",
    op: str = "linear",
) -> Tensor:
    """`x @ weight.T + bias` for x of shape [..., columns]. `op` is "linear" or "head"."""
    if is_plain_call(x, bias):
        repeat = repeats.get((op, x.shape, x.dtype, x.device, weight.layout.key, backend))
        if repeat is not None and (out := repeat(x, weight, bias)) is not None:
            return out
    return _product(op, x, weight, None, bias, backend)


def experts(
    x: Tensor,
    weight: PackedWeight,
    expert_ids: Tensor,
    bias: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Multiply each token of x [T, columns] by each expert that its ids name.

    `expert_ids` is [T] or [T, k], and the result [T, rows] or [T, k, rows]. An id outside the
    stack gives zeros: expert parallelism marks other ranks' experts that way.
    """
    check_routing(x, expert_ids)
    return _product("experts", x, weight, expert_ids, bias, backend)


def check_routing(x: Tensor, expert_ids: Tensor) -> None:
    if x.dim() != 2 or expert_ids.shape[:1] != x.shape[:1] or expert_ids.is_floating_point():
        raise ValueError(
            f"Expected x [T, K] and integer expert ids [T] or [T, k], got {tuple(x.shape)} and "
            f"{expert_ids.dtype} {tuple(expert_ids.shape)}."
        )


def check_input(x: Tensor, layout: Layout) -> None:
    if not x.is_floating_point():
        raise TypeError(f"A quantized layer takes floating-point input, got {x.dtype}.")
    if x.dim() == 0 or x.shape[-1] != layout.columns:
        raise ValueError(f"Expected input of shape [..., {layout.columns}], got {tuple(x.shape)}.")


def as_ids(ids: Tensor, device: torch.device) -> Tensor:
    return ids.to(device, torch.int64).contiguous()


def _product(
    op: str, x: Tensor, weight: PackedWeight, ids: Tensor | None, bias: Tensor | None, backend: str
) -> Tensor:
    check_input(x, weight.layout)
    if dtype := autocast_dtype(x):
        if not is_traced(x):
            return _eagerly_cast(
                op, x if x.dtype is dtype else x.to(dtype), weight, ids, bias, backend
            )
        with torch.autocast(x.device.type, enabled=False):
            return _product(op, x.to(dtype), weight, ids, bias, backend)
    wants_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
    wants_gradient = wants_gradient and torch.is_grad_enabled()
    if is_traced(x) or (wants_gradient and bias is not None and is_traced(bias)):
        # A compiled graph that will never be differentiated can use the cheaper op.
        is_inference = torch.compiler.is_compiling() and not (wants_gradient or is_recording())
        traced = _inference_op if is_inference else _product_op
        return traced(x, ids, bias, *weight.tensors, weight.layout.key, op, backend)
    if wants_gradient:
        return _EagerProduct.apply(x, ids, bias, *weight.tensors, weight.layout.key, op, backend)
    return _multiply(op, x, weight, ids, bias, backend)


def _eagerly_cast(
    op: str, x: Tensor, weight: PackedWeight, ids: Tensor | None, bias: Tensor | None, backend: str
) -> Tensor:
    """The product with autocast off. `torch.autocast` would take longer than a small product."""
    device_type = x.device.type
    torch.set_autocast_enabled(device_type, False)
    try:
        if ids is None:
            return linear(x, weight, bias, backend, op)
        return _product(op, x, weight, ids, bias, backend)
    finally:
        torch.set_autocast_enabled(device_type, True)


def _multiply(
    op: str, x: Tensor, weight: PackedWeight, ids: Tensor | None, bias: Tensor | None, backend: str
) -> Tensor:
    layout, device = weight.layout, x.device
    weight.check(device)
    if (ids is None) != (layout.experts is None):
        raise ValueError(f"{op} cannot take a weight of shape {layout.shape}.")
    if bias is not None:
        if bias.shape != layout.shape[:-1] or bias.device != device:
            raise ValueError(
                f"Expected a bias of shape {layout.shape[:-1]} on {device}, got "
                f"{tuple(bias.shape)} on {bias.device}."
            )
        bias = bias.contiguous()
    leading = x.shape[:-1] if ids is None else ids.shape
    rows = leading.numel()
    if rows == 0:
        return x.new_empty(*leading, layout.rows)
    found = find(op, device, x.dtype, rows, layout, backend)
    flat = x.reshape(-1, layout.columns).contiguous()
    if layout.format.activations in MX_FAMILIES:
        flat = _round_to_mx(flat, layout.format.activations, backend)
    elif ids is None:
        key = (op, x.shape, x.dtype, device, layout.key, backend)
        remember_repeat(key, found, rows, x, weight, bias)
    if ids is None:
        out = found.kernel(flat, weight, bias)
    else:
        out = found.kernel(flat, weight, as_ids(ids, device).view(-1), bias)
    return unflatten_rows(out, leading, layout.rows)


def unflatten_rows(out: Tensor, leading: torch.Size, width: int) -> Tensor:
    """Give a kernel's result the input's leading axes. Another package's may be strided."""
    if out.shape != (leading.numel(), width):
        raise BackendError(f"A kernel returned {tuple(out.shape)} for {(leading.numel(), width)}.")
    # Use `resize_`, not `view`: models write into their layers' results, and autograd forbids that
    # for a view that a custom op returns.
    return out.contiguous().resize_(*leading, width)


def _round_to_mx(x: Tensor, family: str, backend: str) -> Tensor:
    """MX activations are emulated: rounded to the format, then multiplied as floats."""
    kernel = find_helper("mx_quant_dequant", x.device, x.dtype, len(x), backend)
    return kernel(x, FAMILIES[family].element, "even").contiguous()


def _product_body(
    x: Tensor,
    ids: Tensor | None,
    bias: Tensor | None,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    column_scale: Tensor | None,
    layout: str,
    op: str,
    backend: str,
) -> Tensor:
    weight = PackedWeight(Layout.from_key(layout), qweight, scales, zeros, column_scale)
    repeat = repeats.get((op, x.shape, x.dtype, x.device, layout, backend))
    if repeat is not None and (out := repeat(x, weight, bias)) is not None:
        return out
    with torch.autocast(x.device.type, enabled=False):
        return _multiply(op, x, weight, ids, bias, backend)


def _product_fake(
    x: Tensor, ids: Tensor | None, bias: Tensor | None, qweight: Tensor, *_: Any
) -> Tensor:
    return x.new_empty(*(x.shape[:-1] if ids is None else ids.shape), qweight.shape[-2])


_product_op = torch.library.custom_op("hf_quant::packed_product", _product_body, mutates_args=())
_product_op.register_fake(_product_fake)
_inference_op = op_without_gradient("packed_product_inference", _product_body, _product_fake)


@torch.library.custom_op("hf_quant::packed_input_gradient", mutates_args=())
def _input_gradient_op(
    grad: Tensor,
    ids: Tensor | None,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    column_scale: Tensor | None,
    layout: str,
    backend: str,
) -> Tensor:
    weight = PackedWeight(Layout.from_key(layout), qweight, scales, zeros, column_scale)
    device = grad.device
    weight.check(device)
    if len(grad) == 0:
        return grad.new_empty(0, weight.layout.columns)
    kernel = find_kernel("input_gradient", device, grad.dtype, len(grad), weight.layout, backend)
    with torch.autocast(device.type, enabled=False):
        out = kernel(grad.contiguous(), weight, None if ids is None else as_ids(ids, device))
    return out.contiguous()


@_input_gradient_op.register_fake
def _(grad: Tensor, *rest: Any) -> Tensor:
    return grad.new_empty(grad.shape[0], Layout.from_key(rest[-2]).columns)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ids, bias, *tensors, ctx.layout, _, ctx.backend = inputs
    ctx.input_shape = x.shape
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(ids, *tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of x and the bias. The rounding of activations counts as the identity."""
    ids, *tensors = ctx.saved_tensors
    flat, flat_ids = grad.reshape(-1, grad.shape[-1]), None if ids is None else ids.reshape(-1)
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = _input_gradient_op(flat, flat_ids, *tensors, ctx.layout, ctx.backend)
        if ids is not None and ids.dim() > 1:
            grad_x = grad_x.view(*ids.shape, grad_x.shape[-1]).flatten(1, -2).sum(1)
        grad_x = grad_x.view(ctx.input_shape)
    if ctx.needs_input_grad[2]:
        if flat_ids is None:
            grad_bias = flat.sum(0)
        else:
            stack = torch.arange(len(tensors[0]), device=flat.device)
            grad_bias = (stack[:, None] == flat_ids).to(flat.dtype) @ flat
        grad_bias = grad_bias.to(ctx.bias_dtype)
    return grad_x, None, grad_bias, *[None] * 7


_product_op.register_autograd(_backward, setup_context=_save_for_backward)


class _EagerProduct(torch.autograd.Function):
    """`_product_op` for eager training, where nothing traces and the dispatcher only costs time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        out = _product_body(*inputs)
        _save_for_backward(ctx, inputs, out)
        return out

    backward = staticmethod(_backward)
