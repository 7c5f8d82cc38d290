"""The CPU backend: a small C++ library, built at install time for each instruction set."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from .. import selfcheck
from ..formats import Layout
from ..implementation import LARGEST_SIZE_CLASS, Fault, Implementation, Kernel, Request
from ..operations import OPERATIONS
from . import advice, bindings, handover, repeats
from .calls import FLOAT_TYPES
from .handover import HandingKernels, Handover
from .kernels import NativeKernels


class NativeImplementation(Implementation):
    name = "native"
    rank = 200
    operations = frozenset(op for op in OPERATIONS if hasattr(NativeKernels, op))

    def refusal(self, request: Request) -> str | None:
        if request.device.type != "cpu":
            return "it runs only on the CPU"
        is_int8_result = (request.op, request.dtype) == ("quant_gmm", torch.int8)
        if request.dtype not in FLOAT_TYPES and not is_int8_result:
            return "it computes only in float32, bfloat16 and float16"
        library = bindings.load()
        if isinstance(library, str):
            return Fault(library)
        op, dtype = request.op, request.dtype
        layout = request.layout and _small_layout(request.layout)
        if handed := _handover_for(library, request):
            if op == "experts_block":
                return "PyTorch multiplies so many tokens faster on this processor"
            decoding = Request("dequantize", request.device, handed.dtype, 1, layout)
            if fault := _first_use_check(library, decoding):
                return fault
        return _first_use_check(library, Request(op, request.device, dtype, 1, layout))

    def kernel(self, request: Request) -> Kernel:
        library = _loaded_library()
        if not library.has_openmp and torch.get_num_threads() > 1:
            _warn_of_one_thread()
        kernels = NativeKernels(library.functions)
        if handed := _handover_for(library, request):
            return getattr(HandingKernels(kernels, handed), request.op)
        return getattr(kernels, request.op)

    def bind(self, request: Request, *example: Any) -> Kernel | None:
        binder = repeats.BINDERS.get(request.op)
        return None if binder is None else binder(_loaded_library().functions, *example)

    def may_fuse(self, request: Request) -> bool:
        return _handover_for(_loaded_library(), request) is None

    def capture(self, request: Request, block: Any) -> Kernel:
        return NativeKernels(_loaded_library().functions).capture(request.op, block)


def _loaded_library() -> bindings.Library:
    library = bindings.load()
    assert not isinstance(library, str), "a request is accepted only if the library has loaded"
    return library


def _handover_for(library: bindings.Library, request: Request) -> Handover | None:
    """The handover, if a matrix of this request may get enough tokens for it, on average."""
    layout, rows = request.layout, request.rows
    is_product = request.op == "experts_block" or hasattr(HandingKernels, request.op)
    if not is_product or layout is None or layout.format.activations == "int8":
        return None
    # Small calls return here, as looking for AMX enlarges the process's signal frames for good.
    if rows <= handover.ALWAYS_KEPT_TOKENS:
        return None
    handed = handover.on_this_machine(library.isa, request.dtype)
    if handed is None or rows == LARGEST_SIZE_CLASS:  # that class stands for any larger size
        return handed
    return handed if rows > handed.most_kept_tokens * (layout.experts or 1) else None


@functools.cache
def _warn_of_one_thread() -> None:
    """Warn once. pip hides the warning that setup.py gave when it built the library this way."""
    warnings.warn(advice.no_openmp(), stacklevel=2)


def _small_layout(layout: Layout) -> Layout:
    """The shape at which the first-use check tries this format, whatever the weight's own.

    It leaves the last tile and the last vector partly empty, so that the code for edges runs too.
    """
    fmt = layout.format
    # The kernels take whole stretches of 256 columns in one way, and the rest in another.
    columns = 328 if fmt.group_size > 256 else max(328, 3 * fmt.group_size)
    return Layout(fmt, rows=18, columns=columns, experts=layout.experts and 2)


@functools.cache
def _first_use_check(library: bindings.Library, request: Request) -> Fault | None:
    """Compare one kernel with the reference, once for each format and dtype.

    The library is compiled on the user's machine, by a compiler that we may never have tested.
    """
    op, layout = request.op, request.layout
    kernel = getattr(NativeKernels(library.functions), op)
    sizes = OPERATIONS[op].checked_tokens
    cases: list[tuple[int, Mapping[str, Any]]] = [(tokens, {}) for tokens in sizes]
    cases += [(sizes[0], settings) for settings in OPERATIONS[op].variants]
    for tokens, settings in cases:
        rows = tokens * (layout.experts or 1) if layout else tokens
        arguments = selfcheck.sample_arguments(op, layout, request.dtype, rows, **settings)
        if fault := selfcheck.disagreement(request, kernel, arguments):
            return fault
    return None
