"""Records the launches of one kernel call, and makes them again for tensors at other addresses."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..implementation import Kernel
from ..selfcheck import map_tensors, results
from . import launch

ALIGNMENT = 16  # recorded kernels are compiled for addresses that are multiples of this
SCRATCH_ALIGNMENT = 256


class Replay:
    """A kernel's work for arguments of fixed shapes and dtypes.

    The kernel is called once, on meta tensors. It must do nothing but allocate and launch, as
    PyTorch's own operations are not recorded. What it allocates, apart from its result, becomes one
    block of scratch memory, which each call takes anew from PyTorch's allocator. So no tensor is
    kept, and calls are safe on any stream and in a CUDA graph.
    """

    def __init__(
        self, kernel: Kernel, example: tuple[Any, ...], shape: tuple[int, ...], device: torch.device
    ) -> None:
        stand_ins = map_tensors(
            lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), example
        )
        with launch.recording() as launches:
            out = kernel(*stand_ins)
        calls = [launcher.direct_call(grid, arguments) for launcher, grid, arguments in launches]
        given = [tensor.untyped_storage() for tensor in results((stand_ins, out))]
        used = (tensor.untyped_storage() for tensor in results([each for _, each in calls]))
        scratch = list(dict.fromkeys(storage for storage in used if storage not in given))

        self._offsets, self._scratch_bytes = [], 0
        for storage in scratch:
            self._offsets.append(self._scratch_bytes)
            blocks = launch.ceil_div(storage.nbytes(), SCRATCH_ALIGNMENT)
            self._scratch_bytes += blocks * SCRATCH_ALIGNMENT

        # A call lists its addresses, its stream and the constants. Each launch picks from the list.
        variables = [*given, *scratch, launch.STREAM]
        self._constants: list[Any] = []

        def position(argument: Any) -> int:
            if isinstance(argument, Tensor):
                assert argument.storage_offset() == 0
                return variables.index(argument.untyped_storage())
            if argument is launch.STREAM:
                return len(variables) - 1
            self._constants.append(argument)
            return len(variables) + len(self._constants) - 1

        self._launches: list[tuple[Callable[..., None], Callable[..., Any]]] = [
            (run, operator.itemgetter(*map(position, arguments))) for run, arguments in calls
        ]
        self._shape, self._device, self._stream = shape, device, launch.stream_reader()
        self._has_neighbours = torch.cuda.device_count() > 1  # one GPU is always the current one

    def call(self, x: Tensor, addresses: list[Any]) -> Tensor:
        """`addresses` are those of the example's tensors, in order; the list is used up. The result
        has the dtype of `x`."""
        if self._has_neighbours and not launch.is_current(self._device):
            with launch.made_current(self._device):
                return self.call(x, addresses)
        out = x.new_empty(*self._shape)  # PyTorch reads a tuple more slowly
        addresses.append(out.data_ptr())
        if self._offsets:
            scratch = x.new_empty(self._scratch_bytes, dtype=torch.uint8)
            start = scratch.data_ptr()
            addresses += [start + offset for offset in self._offsets]
        addresses.append(self._stream(self._device.index))
        addresses += self._constants
        for run, pick in self._launches:
            run(*pick(addresses))
        return out
