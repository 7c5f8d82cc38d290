"""Compare a kernel with the reference on a small input, before it is trusted with a model.

Compilers, drivers and processors differ, and a kernel that one of them gets wrong raises nothing.
"""

from dataclasses import replace
from typing import Any

import torch

from . import reference
from .formats import Layout, PackedWeight
from .formats.table import SCALE_DTYPES
from .formats.weight import as_bytes
from .implementation import Fault, Kernel, Request


def random_weight(layout: Layout, generator: torch.Generator) -> PackedWeight:
    """Uniform codes and plausible scales, on the CPU."""
    fmt, stack = layout.format, layout.shape[:-2]
    grid = (*stack, layout.rows, layout.groups)

    def uniform(shape: tuple[int, ...], low: float, high: float, dtype: torch.dtype) -> Any:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return as_bytes(values.uniform_(low, high, generator=generator).to(dtype))

    qweight = uniform((*stack, layout.rows, layout.words * 4), 0, 256, torch.uint8)
    step = 1 / fmt.element.largest
    low, high = (120, 126) if fmt.is_mx else (step / 4, step)
    return PackedWeight(
        layout,
        qweight.view(torch.int32),
        uniform(grid, low, high, SCALE_DTYPES[fmt.scale_dtype]),
        None if fmt.symmetric else uniform(grid, 0, (1 << fmt.element.bits) - 1, torch.float16),
        uniform((*stack, layout.columns), 0.5, 2, torch.float16) if fmt.column_scale else None,
    )


def sample_arguments(op: str, layout: Layout, dtype: torch.dtype, rows: int) -> tuple[Any, ...]:
    """Seeded CPU arguments for a packed-weight kernel. The caller's random state is untouched."""
    generator = torch.Generator().manual_seed(0)
    weight = random_weight(layout, generator)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    def ids(count: int) -> torch.Tensor:
        return torch.randint(count, (rows,), generator=generator, device="cpu")

    if op == "dequantize":
        return weight, dtype
    if op == "embedding":
        return ids(layout.rows), weight, dtype
    if op == "input_gradient":
        return normal(rows, layout.rows), weight, ids(layout.experts) if layout.experts else None
    if op == "experts_block":
        down = random_weight(
            replace(layout, rows=layout.columns, columns=layout.rows // 2), generator
        )
        top_k = min(rows, 2)
        x, routing = normal(rows // top_k, layout.columns) / 8, normal(rows // top_k, top_k)
        return (
            x,
            weight,
            down,
            ids(layout.shape[0])[: routing.numel()].view_as(routing),
            routing,
            "silu",
        )
    x, bias = normal(rows, layout.columns), normal(*layout.shape[:-1])
    return (x, weight, ids(layout.shape[0]), bias) if op == "experts" else (x, weight, bias)


def to_device(argument: Any, device: torch.device) -> Any:
    if isinstance(argument, PackedWeight):
        return PackedWeight(*(to_device(part, device) for part in argument))
    return argument.to(device) if isinstance(argument, torch.Tensor) else argument


def results(returned: torch.Tensor | list[torch.Tensor]) -> list[torch.Tensor]:
    """Most kernels return one tensor, and some a list."""
    return returned if isinstance(returned, list) else [returned]


def disagreement(request: Request, kernel: Kernel, arguments: tuple[Any, ...]) -> Fault | None:
    """Run `kernel` on the request's device and the reference on the CPU; say how they differ."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        expected = results(reference.KERNELS[request.op](*arguments))
        try:
            moved = (to_device(each, request.device) for each in arguments)
            actual = [each.cpu().double() for each in results(kernel(*moved))]
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernel
        except Exception as error:
            return Fault(f"its {request.op} kernel failed ({type(error).__name__}: {error})")
    for got, wanted in zip(actual, (each.double() for each in expected), strict=True):
        if torch.equal(got, wanted):  # all zeros, perhaps
            continue
        error_size = float((got - wanted).norm() / wanted.norm())
        # A wrong kernel is wrong by far more than this. It leaves room for TF32 in the reference.
        if not error_size <= max(2 * torch.finfo(request.dtype).eps, 1e-2):
            return Fault(f"its {request.op} kernel differs from the reference by {error_size:.2g}")
    return None
