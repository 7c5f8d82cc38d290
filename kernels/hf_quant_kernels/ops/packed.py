"""Operations on packed weights.

Each is a custom op, for autograd and tracing. Plain eager inference calls the op's body directly,
because the dispatcher costs more than a small layer's product.
"""

from typing import Any

import torch
from torch import Tensor

from ..choose import find_kernel
from ..formats import Layout, PackedWeight


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    backend: str = "auto",
    op: str = "linear",
) -> Tensor:
    """`x @ weight.T + bias` for x of shape [..., columns]. `op` is "linear" or "head"."""
    return _product(op, x, weight, None, bias, backend)


def experts(
    x: Tensor,
    weight: PackedWeight,
    expert_ids: Tensor,
    bias: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """One grouped projection: each token of x [T, columns] through each expert that it names.

    `expert_ids` is [T] or [T, k], and the result [T, rows] or [T, k, rows]. An id outside the
    stack gives zeros: expert parallelism marks other ranks' experts that way.
    """
    if x.dim() != 2 or expert_ids.shape[:1] != x.shape[:1] or expert_ids.is_floating_point():
        raise ValueError(
            f"Expected x [T, K] and integer expert ids [T] or [T, k], got {tuple(x.shape)} and "
            f"{expert_ids.dtype} {tuple(expert_ids.shape)}."
        )
    return _product("experts", x, weight, expert_ids, bias, backend)


def embedding(
    ids: Tensor, weight: PackedWeight, dtype: torch.dtype, backend: str = "auto"
) -> Tensor:
    """The decoded rows that `ids` name."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"Embedding ids must be int32 or int64, got {ids.dtype}.")
    if _is_traced(ids):
        return _decode_op(ids, *weight.tensors, weight.layout.key, dtype, backend)
    return _decode(ids, weight, dtype, backend)


def dequantize(weight: PackedWeight, dtype: torch.dtype, backend: str = "auto") -> Tensor:
    """The whole weight as floats."""
    if _is_traced(weight.qweight):
        return _decode_op(None, *weight.tensors, weight.layout.key, dtype, backend)
    return _decode(None, weight, dtype, backend)


def _is_traced(tensor: Tensor) -> bool:
    """Whether something records operations, and so would miss a kernel called behind its back."""
    return (
        torch.compiler.is_compiling()
        or tensor.is_meta
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def _product(
    op: str, x: Tensor, weight: PackedWeight, ids: Tensor | None, bias: Tensor | None, backend: str
) -> Tensor:
    layout = weight.layout
    if not x.is_floating_point():
        raise TypeError(f"A quantized layer takes floating-point input, got {x.dtype}.")
    if x.dim() == 0 or x.shape[-1] != layout.columns:
        raise ValueError(f"Expected input of shape [..., {layout.columns}], got {tuple(x.shape)}.")
    if torch._C._is_any_autocast_enabled() and not x.is_meta:
        device = x.device.type
        if torch.is_autocast_enabled(device):
            x = x if x.dtype is torch.float64 else x.to(torch.get_autocast_dtype(device))
            with torch.autocast(device, enabled=False):
                return _product(op, x, weight, ids, bias, backend)
    wants_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
    if (wants_gradient and torch.is_grad_enabled()) or _is_traced(x):
        return _product_op(x, ids, bias, *weight.tensors, layout.key, op, backend)
    return _multiply(op, x, weight, ids, bias, backend)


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
    x = x.reshape(-1, layout.columns).contiguous()
    kernel = find_kernel(op, device, x.dtype, rows, layout, backend)
    if ids is None:
        return kernel(x, weight, bias).view(*leading, layout.rows)
    return kernel(x, weight, _flat(ids, device), bias).view(*leading, layout.rows)


def _flat(ids: Tensor, device: torch.device) -> Tensor:
    return ids.to(device, torch.int64).reshape(-1).contiguous()


def _decode(ids: Tensor | None, weight: PackedWeight, dtype: torch.dtype, backend: str) -> Tensor:
    layout = weight.layout
    device = weight.qweight.device if ids is None else ids.device
    weight.check(device)
    if ids is None:
        return find_kernel("dequantize", device, dtype, 1, layout, backend)(weight, dtype)
    if layout.experts is not None:
        raise ValueError(f"embedding cannot take a weight of shape {layout.shape}.")
    if ids.numel() == 0:
        return torch.empty(*ids.shape, layout.columns, dtype=dtype, device=device)
    flat = _flat(ids, device)
    _check_ids(flat, layout.rows)
    kernel = find_kernel("embedding", device, dtype, len(flat), layout, backend)
    return kernel(flat, weight, dtype).view(*ids.shape, layout.columns)


def _check_ids(ids: Tensor, rows: int) -> None:
    if not ids.is_cpu and ids.device.type != "mps":
        # As torch's own lookup does: reading the answer here would stall the device.
        torch._assert_async(((ids >= 0) & (ids < rows)).all(), "embedding index out of range")
        return
    for extreme in map(int, ids.aminmax()):
        if not 0 <= extreme < rows:
            raise IndexError(f"Index {extreme} is out of range for an embedding of {rows} rows.")


@torch.library.custom_op("hf_quant::packed_product", mutates_args=())
def _product_op(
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
    return _multiply(op, x, weight, ids, bias, backend)


@_product_op.register_fake
def _(x: Tensor, ids: Tensor | None, bias: Tensor | None, qweight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*(x.shape[:-1] if ids is None else ids.shape), qweight.shape[-2])


@torch.library.custom_op("hf_quant::packed_decode", mutates_args=())
def _decode_op(
    ids: Tensor | None,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    column_scale: Tensor | None,
    layout: str,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    weight = PackedWeight(Layout.from_key(layout), qweight, scales, zeros, column_scale)
    return _decode(ids, weight, dtype, backend)


@_decode_op.register_fake
def _(ids: Tensor | None, qweight: Tensor, *rest: Any) -> Tensor:
    *_, key, dtype, _ = rest
    layout = Layout.from_key(key)
    shape = layout.shape if ids is None else (*ids.shape, layout.columns)
    return qweight.new_empty(shape, dtype=dtype)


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
    weight.check(grad.device)
    if len(grad) == 0:
        return grad.new_empty(0, weight.layout.columns)
    kernel = find_kernel(
        "input_gradient", grad.device, grad.dtype, len(grad), weight.layout, backend
    )
    with torch.autocast(grad.device.type, enabled=False):
        return kernel(grad.contiguous(), weight, None if ids is None else _flat(ids, grad.device))


@_input_gradient_op.register_fake
def _(grad: Tensor, *rest: Any) -> Tensor:
    return grad.new_empty(grad.shape[0], Layout.from_key(rest[-2]).columns)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ids, bias, *tensors, ctx.layout, _, ctx.backend = inputs
    ctx.input_shape = x.shape
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(ids, *tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Quantized activations pass the gradient straight through."""
    ids, *tensors = ctx.saved_tensors
    flat, flat_ids = grad.reshape(-1, grad.shape[-1]), None if ids is None else ids.reshape(-1)
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = _input_gradient_op(flat, flat_ids, *tensors, ctx.layout, ctx.backend)
        if ids is not None:
            grad_x = grad_x.view(len(ids), ids.shape[1:].numel(), grad_x.shape[-1]).sum(1)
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
