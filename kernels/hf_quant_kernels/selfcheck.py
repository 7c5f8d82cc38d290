"""Compare a kernel with the reference on a small input, before it is trusted with a model.

Compilers, drivers and processors differ, and a kernel that one of them gets wrong raises nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .formats import Layout
from .implementation import Fault, Kernel, Request
from .operations import OPERATIONS
from .samples import Arguments, Sampler


@dataclass(frozen=True)
class TensorKind:
    shape: torch.Size
    dtype: torch.dtype


def sample_arguments(
    op: str, layout: Layout | None, dtype: torch.dtype, rows: int, **settings: Any
) -> Arguments:
    """Seeded CPU arguments for a kernel. `settings` are the keywords of its sample function."""
    return OPERATIONS[op].sample(Sampler(dtype, rows, layout), **settings)


def map_tensors(change: Callable[[Any], Any], value: Any, leaf: type = Tensor) -> Any:
    """`value` with `change` applied to each tensor in its tuples, named tuples, lists and dicts."""
    if isinstance(value, leaf):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, each, leaf) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(
            map_tensors(change, each, leaf) for each in value
        )
    return value


def outline(value: Any) -> Any:
    """`value` with each tensor's shape and dtype in its place. Named tuples stay hashable."""
    return map_tensors(lambda tensor: TensorKind(tensor.shape, tensor.dtype), value)


def filled(outlined: Any, tensors: Iterable[Tensor]) -> Any:
    """The inverse of `outline`, given the tensors in the order of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), outlined, TensorKind)


def to_device(argument: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), argument)


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor in `value`, in the order in which `map_tensors` meets them."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def disagreement(request: Request, kernel: Kernel, arguments: Arguments) -> Fault | None:
    """Run `kernel` on the request's device and the reference on the CPU; say how they differ.

    Each gets its own copy of the CPU `arguments`, and what they write into them is compared too.
    """
    op = request.op
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        expected, expected_arguments = _run(OPERATIONS[op].reference, arguments, "cpu")
        try:
            actual, actual_arguments = _run(kernel, arguments, request.device)
        except torch.OutOfMemoryError:
            raise  # this says nothing about the kernel
        except Exception as error:
            return Fault(f"its {op} kernel failed ({type(error).__name__}: {error})")
        shapes, wanted = ([tuple(each.shape) for each in side] for side in (actual, expected))
        if shapes != wanted:
            return Fault(f"its {op} kernel returns shapes {shapes} in place of {wanted}")
        pairs = list(zip(actual, expected, strict=True))
        for before, got, correct in zip(
            tensors_in(arguments), actual_arguments, expected_arguments, strict=True
        ):
            if not (torch.equal(got, before) and torch.equal(correct, before)):
                # Only changed entries count: one wrong row would vanish in the norm of a cache.
                changed = (got != before) | (correct != before)
                pairs.append((got[changed], correct[changed]))
        return difference(op, pairs, request.dtype)


def difference(op: str, pairs: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype) -> Fault | None:
    """How a kernel's results differ from the correct ones, if by more than rounding in `dtype`."""
    for got, correct in pairs:
        if not (size := _relative_error(got, correct)) <= _tolerance(dtype):
            return Fault(f"its {op} kernel differs from the reference by {size:.2g}")
    return None


def _run(
    kernel: Kernel, arguments: Arguments, device: torch.device | str
) -> tuple[list[Tensor], list[Tensor]]:
    """Call `kernel` on copies on `device`. Returns its results, and the copies, on the CPU."""
    copies = map_tensors(lambda tensor: tensor.to(device, copy=True), arguments)
    returned = kernel(*copies)
    return [each.cpu() for each in tensors_in(returned)], [
        each.cpu() for each in tensors_in(copies)
    ]


def _relative_error(got: Tensor, correct: Tensor) -> float:
    got, correct = got.double(), correct.double()
    # Equal tensors may be all zeros, whose norm cannot be divided by.
    return 0.0 if torch.equal(got, correct) else float((got - correct).norm() / correct.norm())


def _tolerance(dtype: torch.dtype) -> float:
    """A wrong kernel is wrong by far more than this. It leaves room for TF32 in the reference."""
    return max(2 * torch.finfo(dtype).eps if dtype.is_floating_point else 0, 1e-2)
