"""Starts kernels on the right device, with little Python.

Triton's own dispatch costs more than a small product, so calls go around it where they can. That
relies on two things which Triton does not promise: which properties of its arguments a kernel is
compiled for, and the signature of `CompiledKernel.run`. Other releases than the tested ones get
Triton's dispatch, which is slower and always right.
"""

import contextlib
import copy
import functools
import struct
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .device.numbers import INTERPRETED

VERSION = tuple(int(each) for each in triton.__version__.split(".")[:2])
TESTED_VERSIONS = ((3, 6), (3, 7), (3, 8), (3, 9))
# The arguments that bound loops. Triton 3.6's interpreter cannot loop over a tensor with numpy 2.4.
LOOP_BOUNDS = ("steps", "count", "rounds")
STREAM = object()  # marks where the current stream goes among a direct call's arguments

Grid = tuple[int, int]


class Variable:
    """Stands for an integer argument of a recorded launch, whose value each replay gives. That must
    fit in 31 bits, and the kernel must list the argument in `do_not_specialize`."""


class Launch(NamedTuple):
    launcher: "Launcher"
    grid: Grid
    arguments: tuple[Any, ...]


_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Inside, this thread's launches are added to a list, and do not run."""
    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)


def can_skip_dispatch() -> bool:
    """On AMD GPUs, Triton also compiles for the size of each tensor's storage."""
    return VERSION in TESTED_VERSIONS and not INTERPRETED and not torch.version.hip


def stream_reader() -> Callable[[int], int]:
    """The function that gives the handle of a device's current stream."""
    return triton.runtime.driver.active.get_current_stream


def is_current(device: torch.device) -> bool:
    """Triton launches on the current device, wherever the tensors are."""
    return device.type != "cuda" or device.index == torch.cuda.current_device()


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if is_current(device) else torch.cuda.device(device)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def float_bits(number: float) -> int:
    """A float32's bits, for a kernel's `as_float`. A `Launcher` takes only tensors and integers."""
    return struct.unpack("i", struct.pack("f", number))[0]


class Launcher:
    """A kernel for one device, with its compile-time arguments, which are named in capitals and
    come last. Constants that the kernel does not take are ignored."""

    def __init__(
        self,
        function: Any,
        device: torch.device,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
        fuse: bool = True,
        **constants: Any,
    ) -> None:
        self.function, self.device = function, device
        self.constants = {name: constants[name] for name in function.arg_names if name.isupper()}
        self.options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": fuse}
        if registers is not None:
            self.options["maxnreg"] = registers
        self._values = tuple(self.constants.values())
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, grid: Grid, *arguments: Any) -> None:
        if (launches := _recorded.get()) is not None:
            launches.append(Launch(self, grid, arguments))
            return
        with made_current(self.device):
            self.launch(grid, arguments)

    def launch(self, grid: Grid, arguments: tuple[Any, ...]) -> None:
        if INTERPRETED:
            self._interpret(grid, arguments)
            return
        if not can_skip_dispatch():
            self.function[grid](*arguments, *self._values, **self.options)
            return
        # This key tells apart all that Triton compiles a separate kernel for: types, alignment,
        # the number 1 and the width of integers.
        key = tuple(
            [
                (each.dtype, each.data_ptr() & 15 == 0)
                if isinstance(each, Tensor)
                else each is not None and (each & 15 == 0, each == 1, each >> 31 == 0)
                for each in arguments
            ]
        )
        compiled = self._compiled.get(key)
        if compiled is None:
            self._compiled[key] = self.function[grid](*arguments, *self._values, **self.options)
        else:
            compiled[(*grid, 1)](*arguments, *self._values)

    def compile(self, grid: Grid, arguments: tuple[Any, ...]) -> Any:
        """The compiled kernel that Triton picks for these arguments. Nothing runs."""
        for parameter, each in zip(self.function.params, arguments, strict=False):
            assert parameter.do_not_specialize or not isinstance(each, Variable), parameter.name
        arguments = tuple(0 if isinstance(each, Variable) else each for each in arguments)
        return self.function.warmup(*arguments, *self._values, grid=grid, **self.options)

    def direct_call(
        self, grid: Grid, arguments: tuple[Any, ...]
    ) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """The lowest function that makes this launch, and its arguments. The caller must replace
        `STREAM` with a stream's handle, and each tensor with an address that is as well aligned.
        The last argument may be a tuple of further ones."""
        with made_current(self.device):
            compiled = self.compile(grid, arguments)
            run = compiled.run  # reading this loads the kernel on the current device
        kernel, no_hooks = (compiled.function, compiled.packed_metadata), (None, None, None)
        return _unwrapped(run, (*grid, 1, STREAM, *kernel, *no_hooks, *arguments, *self._values))

    def _interpret(self, grid: Grid, arguments: tuple[Any, ...]) -> None:
        import numpy
        import triton.language as tl

        bound = [
            tl.constexpr(each) if name in LOOP_BOUNDS else each
            for name, each in zip(self.function.arg_names, arguments, strict=False)
        ]
        with numpy.errstate(all="ignore"):  # a GPU does not warn of overflow either
            self.function[grid](*bound, **self.constants)


def _unwrapped(run: Any, arguments: tuple[Any, ...]) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The C function that Triton's launcher ends in, with what it would be given.

    The Python around it costs as much as the function. For a kernel that needs no scratch memory it
    only rearranges the arguments, in a way that differs by release, so a copy is watched doing so.
    """
    needs = (getattr(run, f"{kind}_scratch_size", None) for kind in ("global", "profile"))
    if any(size != 0 for size in needs) or getattr(run, "gsan_enabled", False):
        return run, arguments
    watched, calls = copy.copy(run), []
    watched.launch = lambda *given: calls.append(given)
    watched(*arguments)
    (given,) = calls
    return run.launch, given


# For code that names its kernel at each call. A launcher keeps what Triton has compiled for it.
shared_launcher = functools.cache(Launcher)
