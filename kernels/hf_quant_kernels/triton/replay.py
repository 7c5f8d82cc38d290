"""Records the launches of one kernel call, and makes them again for tensors at other addresses."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..implementation import Kernel
from ..selfcheck import map_tensors, tensors_in
from . import launch

ALIGNMENT = 16  # recorded kernels are compiled for addresses that are multiples of this
SCRATCH_ALIGNMENT = 256


class Script:
    """Recorded launches, which can be made again with other addresses and `launch.Variable`s.

    `given` lists the tensors and variables that a caller supplies. Every other tensor of the
    launches gets a place in one block of scratch memory.
    """

    def __init__(
        self, launches: Sequence[launch.Launch], given: Sequence[Tensor | launch.Variable]
    ) -> None:
        calls = [launcher.direct_call(grid, arguments) for launcher, grid, arguments in launches]
        known = [each.untyped_storage() if isinstance(each, Tensor) else each for each in given]
        used = (
            tensor.untyped_storage() for tensor in tensors_in([each.arguments for each in launches])
        )
        scratch = list(dict.fromkeys(storage for storage in used if storage not in known))

        self._offsets, self.scratch_bytes = [], 0
        for storage in scratch:
            self._offsets.append(self.scratch_bytes)
            self.scratch_bytes += aligned(storage.nbytes())

        # A call lists its addresses, its stream and the constants. Each launch picks from the list.
        variables = [*known, *scratch, launch.STREAM]
        self._constants: list[Any] = []

        def position(argument: Any) -> int:
            if isinstance(argument, Tensor):
                assert argument.storage_offset() == 0
                return variables.index(argument.untyped_storage())
            if argument is launch.STREAM or isinstance(argument, launch.Variable):
                return variables.index(argument)
            self._constants.append(argument)
            return len(variables) + len(self._constants) - 1

        def picker(arguments: tuple[Any, ...]) -> Callable[[list[Any]], tuple[Any, ...]]:
            if type(arguments[-1]) is not tuple:
                return operator.itemgetter(*map(position, arguments))
            head, tail = (
                operator.itemgetter(*map(position, each))
                for each in (arguments[:-1], arguments[-1])
            )
            return lambda values: (*head(values), tail(values))

        self._launches = [(run, picker(arguments)) for run, arguments in calls]

    def rest(self, scratch: int, stream: int) -> list[Any]:
        """What follows the given values in a call, for scratch memory at this address."""
        return [*[scratch + offset for offset in self._offsets], stream, *self._constants]

    def run(self, values: list[Any]) -> None:
        """Launch on the current device. `values` has those of `given`, and then `rest`."""
        for run, pick in self._launches:
            run(*pick(values))


def aligned(size: int) -> int:
    return launch.ceil_div(size, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT


def on_meta(example: Any) -> Any:
    """`example` with a new, contiguous meta tensor in place of each of its own."""
    return map_tensors(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), example)


class Replay(Script):
    """A kernel's work for arguments of fixed shapes and dtypes.

    The kernel is called once, on meta tensors. It must do nothing but allocate and launch, as
    PyTorch's own operations are not recorded. What it allocates, apart from its result, becomes one
    block of scratch memory, which each call takes anew from PyTorch's allocator. So no tensor is
    kept, and calls are safe on any stream and in a CUDA graph.
    """

    def __init__(
        self, kernel: Kernel, example: tuple[Any, ...], shape: tuple[int, ...], device: torch.device
    ) -> None:
        stand_ins = on_meta(example)
        with launch.recording() as launches:
            out = kernel(*stand_ins)
        super().__init__(launches, tensors_in((stand_ins, out)))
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
            scratch = x.new_empty(self.scratch_bytes, dtype=torch.uint8)
            start = scratch.data_ptr()
            addresses += [start + offset for offset in self._offsets]
        addresses.append(self._stream(self._device.index))
        addresses += self._constants
        for run, pick in self._launches:
            run(*pick(addresses))
        return out
