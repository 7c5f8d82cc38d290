"""When a kernel may be called directly.

Each operation is a custom op, for autograd and tracing. Plain eager code calls the op's body
instead, because the dispatcher costs more than a small layer's product.

Telling the two cases apart quickly takes private names of PyTorch. If a release drops one, its
stand-in here gives a safe answer: calls are slower, and results are the same.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

# The private names that this PyTorch lacks.
MISSING_NAMES: list[str] = []


def _private(name: str, stand_in: Callable[[], Any]) -> Callable[[], Any]:
    if not hasattr(torch._C, name):
        MISSING_NAMES.append(f"torch._C.{name}")
    return getattr(torch._C, name, stand_in)


class _ProbedForwardMode:
    """Stands in for `forward_ad._current_level`, which is negative outside forward-mode AD."""

    _probe = torch.zeros((), dtype=torch.float32, device="cpu")

    @property
    def _current_level(self) -> int:
        if is_compiling():
            return -1
        try:
            forward_ad.make_dual(self._probe, self._probe)
        except RuntimeError:  # there is no level to make it on
            return -1
        return 0


_are_functorch_transforms_active = _private("_are_functorch_transforms_active", lambda: False)
_get_tracing_state = _private("_get_tracing_state", lambda: torch.jit.is_tracing() or None)
_is_any_autocast_enabled = _private("_is_any_autocast_enabled", lambda: True)
_len_torch_dispatch_stack = _private("_len_torch_dispatch_stack", lambda: 0)
_forward_mode: Any = forward_ad
if not hasattr(forward_ad, "_current_level"):
    MISSING_NAMES.append("forward_ad._current_level")
    _forward_mode = _ProbedForwardMode()
# Without every name we cannot be sure that nothing is recording, so all calls use the dispatcher.
_ALWAYS_DISPATCH = bool(MISSING_NAMES)


def is_traced(tensor: Tensor) -> bool:
    """Whether something may be recording operations, and so would miss a direct call of a kernel.

    Raises under a transform that the ops have no rule for: PyTorch would drop a tangent silently.
    """
    if _forward_mode._current_level >= 0 or _are_functorch_transforms_active():
        raise NotImplementedError(
            "hf_quant's kernels cannot run under forward-mode AD or a torch.func transform (jvp, "
            "vmap, grad). Use backward() or torch.autograd.grad, or call model.dequantize() first."
        )
    return (
        is_compiling()
        or _ALWAYS_DISPATCH
        or (type(tensor) is not Tensor and type(tensor) is not Parameter)
        or tensor.is_meta
        or _len_torch_dispatch_stack() > 0
        or _get_tracing_state() is not None
    )


def require_no_forward_mode() -> None:
    """Raise under forward-mode AD. An op that has only a backward formula calls this."""
    if _forward_mode._current_level >= 0:
        raise NotImplementedError(
            "This operator cannot run under forward-mode AD (jvp, jacfwd), which would lose its "
            "tangent. Use backward() or torch.autograd.grad."
        )


def is_exporting() -> bool:
    """Under PyTorch 2.11's `torch.compile`, the public function of this name always says yes."""
    return getattr(torch.compiler, "_is_exporting_flag", True)


def is_recording() -> bool:
    """Whether export or `jit.trace` is running. Their graphs may be differentiated later, even if
    the example input wants no gradient."""
    return is_exporting() if is_compiling() else _get_tracing_state() is not None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a product with `x`; None where autocast is off."""
    if not _is_any_autocast_enabled() or x.is_meta:
        return None
    if not torch.is_autocast_enabled(x.device.type):
        return None
    return x.dtype if x.dtype is torch.float64 else torch.get_autocast_dtype(x.device.type)


def is_plain_call(x: Tensor, other: Tensor | None) -> bool:
    """Whether the call is untraced, outside autocast, and wants no gradient for `x` or `other`."""
    if is_traced(x) or _is_any_autocast_enabled():
        return False
    return not (
        torch.is_grad_enabled() and (x.requires_grad or (other is not None and other.requires_grad))
    )


def is_inference(*tensors: Tensor | None) -> bool:
    """Whether a kernel that has no custom op may take these tensors."""
    return all(is_plain_call(tensor, None) for tensor in tensors if tensor is not None)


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
