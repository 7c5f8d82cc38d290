"""The CPU backend: a small C++ library, built at install time for each instruction set."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from .. import selfcheck
from ..formats import Layout
from ..implementation import Fault, Implementation, Kernel, Request
from ..operations import OPERATIONS
from . import advice, bindings, repeats
from .calls import FLOAT_TYPES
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
        layout = request.layout and _small_layout(request.layout)
        return _first_use_check(
            library, Request(request.op, request.device, request.dtype, 1, layout)
        )

    def kernel(self, request: Request) -> Kernel:
        library = _loaded_library()
        if not library.has_openmp and torch.get_num_threads() > 1:
            _warn_of_one_thread()
        return getattr(NativeKernels(library.functions), request.op)

    def bind(self, request: Request, *example: Any) -> Kernel | None:
        binder = repeats.BINDERS.get(request.op)
        return None if binder is None else binder(_loaded_library().functions, *example)

    def capture(self, request: Request, block: Any) -> Kernel:
        return NativeKernels(_loaded_library().functions).capture(request.op, block)


def _loaded_library() -> bindings.Library:
    library = bindings.load()
    assert not isinstance(library, str), "a request is accepted only if the library has loaded"
    return library


@functools.cache
def _warn_of_one_thread() -> None:
    """Warn once. pip hides the warning that setup.py gave when it built the library this way."""
    warnings.warn(advice.no_openmp(), stacklevel=2)


def _small_layout(layout: Layout) -> Layout:
    """The layout that stands for all of this format in the check. It fills no tile or vector."""
    fmt = layout.format
    columns = 200 if fmt.group_size > 256 else max(200, 3 * fmt.group_size)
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
