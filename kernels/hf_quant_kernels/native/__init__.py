"""The CPU backend: a small C++ library, built at install time for each instruction set."""

import functools
import warnings

import torch

from .. import selfcheck
from ..formats import Format, Layout
from ..implementation import Fault, Implementation, Kernel, Request
from . import bindings
from .calls import TYPES
from .kernels import NativeKernels

_ONE_CALL_FOR_EACH_KERNEL = (
    (1, torch.float32),
    (7, torch.float32),
    (128, torch.float32),
    (32, torch.bfloat16),
)


class NativeImplementation(Implementation):
    name = "native"
    rank = 200

    def refusal(self, request: Request) -> str | None:
        if request.device.type != "cpu":
            return "it runs only on the CPU"
        if not hasattr(NativeKernels, request.op):
            return f"it has no {request.op} kernel"
        if request.dtype not in TYPES:
            return "it computes only in float32, bfloat16 and float16"
        library = bindings.load()
        if isinstance(library, str):
            return Fault(library)
        return _first_use_check(library, request.layout.format) if request.layout else None

    def kernel(self, request: Request) -> Kernel:
        library = bindings.load()
        assert not isinstance(library, str)
        if not library.has_openmp and torch.get_num_threads() > 1:
            _warn_of_one_thread()
        return getattr(NativeKernels(library.functions), request.op)


@functools.cache
def _warn_of_one_thread() -> None:
    """Warn once. pip hides the warning that setup.py gave when it built the library this way."""
    warnings.warn(bindings.NO_OPENMP, stacklevel=2)


@functools.cache
def _first_use_check(library: bindings.Library, fmt: Format) -> Fault | None:
    """The library is compiled on the user's machine, by a compiler that we may never have met."""
    columns = 200 if fmt.group_size > 256 else max(200, 3 * fmt.group_size)
    layout = Layout(fmt, rows=9, columns=columns)
    for tokens, dtype in _ONE_CALL_FOR_EACH_KERNEL:
        request = Request("linear", torch.device("cpu"), dtype, tokens, layout)
        arguments = selfcheck.sample_arguments("linear", layout, dtype, tokens)
        if fault := selfcheck.disagreement(
            request, NativeKernels(library.functions).linear, arguments
        ):
            return fault
    return None
