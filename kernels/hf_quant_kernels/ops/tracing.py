"""When a kernel may be called directly.

Each operation is a custom op, for autograd and tracing. Plain eager inference calls the op's body
instead, because the dispatcher costs more than a small layer's product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting
from torch.nn import Parameter


def is_traced(tensor: Tensor) -> bool:
    """Whether something records operations, and so would miss a kernel called behind its back.

    Raises under a transform that the ops have no rule for: PyTorch would drop a tangent silently.
    """
    if forward_ad._current_level >= 0 or _are_functorch_transforms_active():
        raise NotImplementedError(
            "hf_quant's kernels cannot run under forward-mode AD or a torch.func transform (jvp, "
            "vmap, grad). Use backward() or torch.autograd.grad, or call model.dequantize() first."
        )
    return (
        is_compiling()
        or (type(tensor) is not Tensor and type(tensor) is not Parameter)
        or tensor.is_meta
        or _len_torch_dispatch_stack() > 0
        or _get_tracing_state() is not None
    )


def require_no_forward_mode() -> None:
    """For the body of an op that is differentiable, but has a backward alone."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError(
            "This operator cannot run under forward-mode AD (jvp, jacfwd), which would lose its "
            "tangent. Use backward() or torch.autograd.grad."
        )


def is_recording() -> bool:
    """Whether this makes a graph that may be differentiated later, whatever its example wants."""
    return is_exporting() if is_compiling() else _get_tracing_state() is not None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a product with `x`; None where autocast is off."""
    if not _is_any_autocast_enabled() or x.is_meta:
        return None
    if not torch.is_autocast_enabled(x.device.type):
        return None
    return x.dtype if x.dtype is torch.float64 else torch.get_autocast_dtype(x.device.type)


def is_plain_call(x: Tensor, other: Tensor | None) -> bool:
    """Not traced, under no autocast, and with no gradient wanted for `x` or `other`."""
    if is_traced(x) or _is_any_autocast_enabled():
        return False
    return not (
        torch.is_grad_enabled() and (x.requires_grad or (other is not None and other.requires_grad))
    )


def op_without_gradient(name: str, body: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register a custom op that autograd never sees. A compiled model calls it several times
    faster than one made by `torch.library.custom_op`."""
    qualified = f"hf_quant::{name}"
    torch.library.define(
        qualified,
        torch.library.infer_schema(body, mutates_args=()),
        tags=[torch.Tag.pt2_compliant_tag],
    )
    torch.library.impl(qualified, "default", body)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.hf_quant, name).default
