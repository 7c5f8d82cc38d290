"""The ranked implementations, and the choice among them."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import torch

from .checks import require_choice
from .formats import Layout
from .implementation import BackendError, Fault, Implementation, Kernel, Request
from .native import NativeImplementation, NativeKernels
from .reference import TorchImplementation
from .triton import TritonImplementation

LARGEST_SIZE_CLASS = 4096
MOST_REPEATED_TOKENS = 16  # beyond, Python's share is small and shapes are many

_implementations: list[Implementation] = [
    TritonImplementation(),
    NativeImplementation(),
    TorchImplementation(),
]
_kernels: dict[tuple[object, ...], Kernel] = {}
_shortcuts: dict[tuple[object, ...], Kernel | None] = {}
repeats: dict[tuple[object, ...], Kernel | None] = {}
_reported_faults: set[str] = set()


class Choice(NamedTuple):
    implementation: Implementation
    passed_over: dict[str, str]  # each backend of higher rank, with its reason


def register_implementation(implementation: Implementation) -> None:
    """Add a backend. The built-in ranks are 300 (triton), 200 (native) and 100 (torch)."""
    if not isinstance(implementation, Implementation):
        raise TypeError(f"Expected an instance of Implementation, got {implementation!r}.")
    if implementation.name in backend_names():
        raise ValueError(f"The backend name {implementation.name!r} is taken.")
    _implementations[:] = sorted([*_implementations, implementation], key=lambda each: -each.rank)
    forget_choices()


def backend_names() -> tuple[str, ...]:
    return ("auto", *(implementation.name for implementation in _implementations))


def require_backend(backend: str) -> None:
    """Operators call this too, because an empty input never reaches `choose`."""
    require_choice("backend", backend, backend_names())


def size_class(rows: int) -> int:
    return min(1 << max(rows - 1, 0).bit_length(), LARGEST_SIZE_CLASS)


def choose(request: Request, backend: str = "auto") -> Choice:
    """The best backend for the request. Only "auto" falls back; a named one runs or raises."""
    require_backend(backend)
    request = replace(request, named=backend != "auto")
    passed_over: dict[str, str] = {}
    for implementation in _implementations:
        if backend not in ("auto", implementation.name):
            continue
        reason = implementation.refusal(request)
        if reason is None:
            return Choice(implementation, passed_over)
        passed_over[implementation.name] = reason
    others = ", ".join(repr(name) for name in backend_names() if name != backend)
    raise BackendError(
        f"backend={backend!r} cannot run {request.op} in {request.dtype} on {request.device}: "
        f"{'; '.join(passed_over.values())}. The other choices are {others}."
    )


def find_kernel(
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    layout: Layout | None = None,
    backend: str = "auto",
) -> Kernel:
    """`choose`, cached: this runs once per layer and token."""
    rows = size_class(rows)
    key = (op, device, dtype, rows, layout and layout.key, backend)
    kernel = _kernels.get(key)
    if kernel is None:
        request = Request(op, device, dtype, rows, layout, named=backend != "auto")
        choice = choose(request, backend)
        _warn_of_faults(choice)
        kernel = _kernels[key] = choice.implementation.kernel(request)
    return kernel


def find_shortcut(
    shortcut: str,
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    first: Layout,
    second: Layout,
    backend: str,
) -> Kernel | None:
    """A kernel that fuses two calls of `op`, if the backend that would run both of them has one.

    A slower backend's shortcut never displaces a faster backend's plain kernels.
    """
    rows = size_class(rows)
    key = (shortcut, device, dtype, rows, first.key, second.key, backend)
    if key not in _shortcuts:
        request = Request(op, device, dtype, rows, first, named=backend != "auto")
        choice = choose(request, backend)
        _warn_of_faults(choice)
        chosen, fused = choice.implementation, replace(request, op=shortcut)
        usable = (
            (first.format.weights, first.format.activations)
            == (second.format.weights, second.format.activations)
            and choose(replace(request, layout=second), backend).implementation is chosen
            and chosen.refusal(fused) is None
        )
        _shortcuts[key] = chosen.kernel(fused) if usable else None
    return _shortcuts[key]


def remember_repeat(
    key: tuple[object, ...], kernel: Kernel, op: str, x: torch.Tensor, *arguments: object
) -> None:
    """After a checked call, keep a way to make the same again with less Python, if there is one.

    `key` holds every shape, dtype and device that was checked. Decoding repeats the same few calls,
    and their checks cost as much as a small layer's product.
    """
    if key not in repeats and x.shape[:-1].numel() <= MOST_REPEATED_TOKENS:
        owner = getattr(kernel, "__self__", None)
        repeats[key] = owner.repeat(op, x, *arguments) if isinstance(owner, NativeKernels) else None


def forget_choices() -> None:
    repeats.clear()
    _kernels.clear()
    _shortcuts.clear()


def _warn_of_faults(choice: Choice) -> None:
    for name, reason in choice.passed_over.items():
        if isinstance(reason, Fault) and reason not in _reported_faults:
            _reported_faults.add(reason)
            warnings.warn(
                f"hf_quant is using the slower {choice.implementation.name!r} backend in place of "
                f"{name!r}: {reason}.",
                stacklevel=2,
            )
