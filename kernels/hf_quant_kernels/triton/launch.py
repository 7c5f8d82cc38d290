"""Starting kernels: on the right device, and with little Python."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .device.numbers import INTERPRETED

# These bound loops. Triton 3.6's interpreter cannot loop over a tensor with numpy 2.4.
LOOP_BOUNDS = ("steps", "count")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Launcher:
    """A kernel with its compile-time arguments, which come last, for one device."""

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

    def __call__(self, grid: tuple[int, int], *arguments: Any) -> None:
        # Triton launches on the current device, wherever the tensors are.
        if self.device.type == "cuda" and self.device.index != torch.cuda.current_device():
            guard: Any = torch.cuda.device(self.device)
        else:
            guard = contextlib.nullcontext()
        with guard:
            self.launch(grid, arguments)

    def launch(self, grid: tuple[int, int], arguments: tuple[Any, ...]) -> None:
        if INTERPRETED:
            self._interpret(grid, arguments)
            return
        if torch.version.hip:  # there, Triton also specializes on the size of each storage
            self.function[grid](*arguments, *self._values, **self.options)
            return
        # Triton's own dispatch costs more than a small product. This key tells apart all that
        # it specializes on: types, alignment, the number 1 and the width of integers.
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

    def _interpret(self, grid: tuple[int, int], arguments: tuple[Any, ...]) -> None:
        import numpy
        import triton.language as tl

        bound = [
            tl.constexpr(each) if name in LOOP_BOUNDS else each
            for name, each in zip(self.function.arg_names, arguments, strict=False)
        ]
        with numpy.errstate(all="ignore"):  # a GPU overflows without a word
            self.function[grid](*bound, **self.constants)
