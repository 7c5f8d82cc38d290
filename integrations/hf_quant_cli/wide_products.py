"""Running a float model in bfloat16 on a CPU that has no instructions for it.

PyTorch's own bfloat16 products are several times slower there than float32 ones. Both sum in
float32 and round once, so taking a product in float32 changes only the order of its sum.
"""

import contextlib
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
TILE = 2**21  # This many weights are float32 at a time, so the memory stays as it was.


def quick_products(model: Any) -> contextlib.AbstractContextManager[Any]:
    """A context for work that is not timed. It does nothing where the model is quick already."""
    if model.dtype != torch.bfloat16 or model.device.type != "cpu" or _has_quick_bfloat16():
        return contextlib.nullcontext()
    return WideProducts()


def _has_quick_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class WideProducts(TorchDispatchMode):
    """Takes the CPU's bfloat16 products in float32."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wide, kwargs = WIDE.get(op), kwargs or {}
        if wide is None or args[0].dtype != torch.bfloat16 or not args[0].is_cpu:
            return op(*args, **kwargs)
        return wide(*args, **kwargs)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    out = a.new_empty(*a.shape[:-1], b.shape[-1], dtype=dtype)
    for left, right, result in zip(a, b, out, strict=True) if a.dim() == 3 else [(a, b, out)]:
        wide, width = left.float(), 1 + TILE // max(len(right), 1)
        for start in range(0, right.shape[1], width):
            result[:, start : start + width] = wide @ right[:, start : start + width].float()
    return out


def _added_product(start: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    out = _product(a, b, torch.float32).mul_(alpha)
    return (out.add_(start, alpha=beta) if beta else out).bfloat16()


def _grouped_product(a: Tensor, b: Tensor, ends: Tensor | None = None, *rest: Any) -> Tensor:
    if ends is None or rest:
        return aten._grouped_mm.default(a, b, ends, *rest)
    out = a.new_zeros(*[len(ends)] * (a.dim() == b.dim()), a.shape[-2], b.shape[-1])
    for index, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        group = slice(start, end)
        if a.dim() == b.dim():
            out[index] = _product(a[:, group], b[group])
        elif b.dim() == 3:
            out[group] = _product(a[group], b[index])
        else:
            out[:, group] = _product(a[index], b[:, group])
    return out


WIDE: dict[Any, Any] = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.addmm.default: _added_product,
    aten.baddbmm.default: _added_product,
    aten._grouped_mm.default: _grouped_product,
}
