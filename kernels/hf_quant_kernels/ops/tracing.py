"""When a kernel may be called directly.

Each operation is a custom op, for autograd and tracing. Plain eager inference calls the op's body
instead, because the dispatcher costs more than a small layer's product.
"""

import torch
from torch import Tensor


def is_traced(tensor: Tensor) -> bool:
    """Whether something records operations, and so would miss a kernel called behind its back."""
    return (
        torch.compiler.is_compiling()
        or tensor.is_meta
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a product with `x`; None where autocast is off."""
    if not torch._C._is_any_autocast_enabled() or x.is_meta:
        return None
    if not torch.is_autocast_enabled(x.device.type):
        return None
    return x.dtype if x.dtype is torch.float64 else torch.get_autocast_dtype(x.device.type)
