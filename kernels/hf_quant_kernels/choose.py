"""The ranked backends, and the choice among them for each kind of call."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import torch

from .checks import require_choice
from .formats import Layout
from .implementation import LARGEST_SIZE_CLASS, BackendError, Fault, Implementation, Kernel, Request
from .native import NativeImplementation
from .operations import OPERATIONS
from .torch_backend import TorchImplementation
from .triton import TritonImplementation

# Larger calls are not bound: Python is a small part of their time, and their shapes are many.
MOST_REPEATED_TOKENS = 16
# A model spends most of its time in these operations.
PRODUCTS = ("linear", "head", "experts")


class Choice(NamedTuple):
    implementation: Implementation
    passed_over: dict[str, str]  # each backend of higher rank, with its reason


class Found(NamedTuple):
    """A kernel, with the backend that supplied it and the request that it answers."""

    kernel: Kernel
    implementation: Implementation
    request: Request


_REFERENCE = TorchImplementation()
_implementations: list[Implementation] = [
    TritonImplementation(),
    NativeImplementation(),
    _REFERENCE,
]
_found: dict[tuple[object, ...], Found] = {}
_helpers: dict[tuple[object, ...], Kernel] = {}
_shortcuts: dict[tuple[object, ...], Found | None] = {}
# What `Implementation.bind` returned, by the operator's own key. Operators read this directly.
repeats: dict[tuple[object, ...], Kernel | None] = {}
# Whoever keeps a kernel must choose again once this entry is another object.
state = {"epoch": object()}
_reported_faults: set[str] = set()
_reported_device_types: set[str] = set()


def register_implementation(implementation: Implementation) -> None:
    """Add a backend. The built-in ranks are 300 (triton), 200 (native) and 100 (torch)."""
    if not isinstance(implementation, Implementation):
        raise TypeError(f"Expected an instance of Implementation, got {implementation!r}.")
    if implementation.name in backend_names():
        raise ValueError(f"The backend name {implementation.name!r} is taken.")
    _implementations[:] = sorted([*_implementations, implementation], key=lambda each: -each.rank)
    forget_choices()


def backend_names() -> tuple[str, ...]:
    """The valid values of `backend=`."""
    return ("auto", *(implementation.name for implementation in _implementations))


def require_backend(backend: str) -> None:
    """Raise for an unknown name. Operators call this, as an empty input never reaches `choose`."""
    require_choice("backend", backend, backend_names())


def size_class(rows: int) -> int:
    """`rows` rounded up to a power of two, so that few requests cover every size."""
    return min(1 << max(rows - 1, 0).bit_length(), LARGEST_SIZE_CLASS)


def choose(request: Request, backend: str = "auto") -> Choice:
    """The best backend for the request. Only "auto" falls back; a named one runs or raises."""
    require_backend(backend)
    require_choice("operation", request.op, tuple(OPERATIONS))
    request = replace(request, named=backend != "auto")
    passed_over: dict[str, str] = {}
    for implementation in _implementations:
        if backend not in ("auto", implementation.name):
            continue
        reason = _refusal(implementation, request)
        if reason is None:
            return Choice(implementation, passed_over)
        passed_over[implementation.name] = reason
    others = ", ".join(repr(name) for name in backend_names() if name != backend)
    raise BackendError(
        f"backend={backend!r} cannot run {request.op} in {request.dtype} on {request.device}: "
        f"{'; '.join(passed_over.values())}. The other choices are {others}."
    )


def find(
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    layout: Layout | None = None,
    backend: str = "auto",
) -> Found:
    """The chosen backend's kernel. The answer is cached, as this runs for each layer and token."""
    rows = size_class(rows)
    key = (op, device, dtype, rows, layout and layout.key, backend)
    found = _found.get(key)
    if found is None:
        request = Request(op, device, dtype, rows, layout, named=backend != "auto")
        chosen = _choose_and_warn(request, backend)
        found = _found[key] = Found(chosen.kernel(request), chosen, request)
    return found


def find_kernel(
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    layout: Layout | None = None,
    backend: str = "auto",
) -> Kernel:
    """`find`, for a caller that needs only the kernel."""
    return find(op, device, dtype, rows, layout, backend).kernel


def find_helper(
    op: str, device: torch.device, dtype: torch.dtype, rows: int, backend: str
) -> Kernel:
    """The kernel for a step beside the main work, such as the search or rounding activations.

    A backend is named for its products, and need not have these kernels. If the named one declines,
    the reference runs, and never another backend, which the user may be trying to avoid. A fault in
    the named backend still raises.
    """
    rows = size_class(rows)
    key = (op, device, dtype, rows, backend)
    if key not in _helpers:
        request = Request(op, device, dtype, rows, named=True)
        reasons = [_refusal(each, request) for each in _implementations if each.name == backend]
        declines = any(reason is not None and not isinstance(reason, Fault) for reason in reasons)
        name = _REFERENCE.name if declines else backend
        _helpers[key] = find_kernel(op, device, dtype, rows, None, name)
    return _helpers[key]


def find_shortcut(
    shortcut: str,
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    first: Layout,
    second: Layout,
    backend: str,
) -> Found | None:
    """A kernel that fuses two calls of `op`, if the backend that would run both of them has one.

    A slower backend's shortcut never displaces a faster backend's plain kernels.
    """
    rows = size_class(rows)
    key = (shortcut, device, dtype, rows, first.key, second.key, backend)
    if key not in _shortcuts:
        request = Request(op, device, dtype, rows, first, named=backend != "auto")
        chosen, fused = _choose_and_warn(request, backend), replace(request, op=shortcut)
        usable = (
            first.format.weights == second.format.weights
            and first.format.activations == second.format.activations
            and choose(replace(request, layout=second), backend).implementation is chosen
        )
        if usable and (reason := _refusal(chosen, fused)) is not None:
            usable = False
            _warn_of_fault(reason, f"the {chosen.name!r} backend's slower, unfused kernels")
        _shortcuts[key] = Found(chosen.kernel(fused), chosen, fused) if usable else None
    return _shortcuts[key]


def is_outranked(implementation: Implementation, request: Request, backend: str) -> bool:
    """Whether "auto" would give the request to a backend above this one."""
    above = _implementations[: _implementations.index(implementation)]
    return backend == "auto" and any(_refusal(each, request) is None for each in above)


def remember_repeat(key: tuple[object, ...], found: Found, tokens: int, *example: object) -> None:
    """Let the backend bind a call that has just been checked, and keep the result in `repeats`.

    `key` must hold every shape, dtype and device that `Implementation.bind` lets a backend rely on.
    """
    if key not in repeats and tokens <= MOST_REPEATED_TOKENS:
        repeats[key] = found.implementation.bind(found.request, *example)


def forget_choices() -> None:
    """Empty every cache of kernels, so that the next calls choose again."""
    for cache in (repeats, _found, _helpers, _shortcuts):
        cache.clear()
    state["epoch"] = object()


def _refusal(implementation: Implementation, request: Request) -> str | None:
    listed = implementation.operations
    is_asked = not OPERATIONS[request.op].opt_in if listed is None else request.op in listed
    return implementation.refusal(request) if is_asked else f"it has no {request.op} kernel"


def _choose_and_warn(request: Request, backend: str) -> Implementation:
    chosen, passed_over = choose(request, backend)
    for name, reason in passed_over.items():
        _warn_of_fault(reason, f"the slower {chosen.name!r} backend in place of {name!r}")
    if backend == "auto" and chosen is _REFERENCE and request.op in PRODUCTS:
        _warn_of_device_without_kernels(request.device.type)
    return chosen


def _warn_of_device_without_kernels(device_type: str) -> None:
    """Warn once of a device that no fast backend serves. docs/devices.md has the measurement."""
    # A CPU and a GPU have kernels, and a fault warns if they fail. Meta tensors cost nothing.
    if device_type in ("cpu", "cuda", "meta") or device_type in _reported_device_types:
        return
    _reported_device_types.add(device_type)
    warnings.warn(
        f"hf_quant has no kernels for {device_type!r}, so its 'torch' backend decodes every weight "
        "again for each token. On a CPU, that made a layer about 50 times slower than the native "
        f"kernels; it has not been timed on {device_type!r}. To use those kernels, load the model "
        'with device_map="cpu", or give the command --device cpu. To stay here without this '
        "warning, give HfQuantConfig "
        'backend="torch".',
        stacklevel=2,
    )


def _warn_of_fault(reason: str, replacement: str) -> None:
    """Warn once of each fault. An ordinary refusal needs no warning."""
    if isinstance(reason, Fault) and reason not in _reported_faults:
        _reported_faults.add(reason)
        warnings.warn(f"hf_quant is using {replacement}: {reason}.", stacklevel=2)
