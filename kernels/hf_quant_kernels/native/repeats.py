"""The native backend's `Implementation.bind`: quick versions of the calls that decoding repeats.

Whatever follows from the first call's shapes and dtypes is worked out once. A later call only reads
the tensors' addresses, and makes sure that the memory there is what the kernel will index. If it is
not, the function returns None, and the operator's checked path runs the call or says what is wrong.
"""

import ctypes
import math
from collections.abc import Callable

from torch import Tensor

from ..formats import PARTS, Layout, PackedWeight
from ..implementation import Kernel
from .calls import FLOAT_TYPES, describe, experts_block_call, product_call


def _address_reader(layout: Layout) -> Callable[[PackedWeight], list[int] | None]:
    """A function that gives a weight's `CWeight` fields, or None if it does not fit `layout`."""
    absent = [describe(layout), *[0] * len(PARTS)]
    parts = zip(layout.shapes, PARTS, strict=True)
    sizes = [
        (i, math.prod(shape) * part.dtype.itemsize)
        for i, (shape, part) in enumerate(parts, 1)
        if shape
    ]

    def read(weight: PackedWeight) -> list[int] | None:
        addresses = absent.copy()
        for index, size in sizes:
            part: Tensor | None = weight[index]  # type: ignore[assignment]
            if part is None or part.nbytes != size or not (part.is_cpu and part.is_contiguous()):
                return None
            addresses[index] = part.data_ptr()
        return addresses

    return read


def linear(library: ctypes.CDLL, first_x: Tensor, first_weight: PackedWeight, *_: object) -> Kernel:
    layout, dtype = first_weight.layout, first_x.dtype
    shape, rows = (*first_x.shape[:-1], layout.rows), first_x.shape[:-1].numel()
    call, read = product_call(library, dtype, dtype, rows, 1), _address_reader(layout)

    def run(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor | None:
        addresses = read(weight)
        if addresses is None or not x.is_contiguous():
            return None
        if bias is None:
            bias_address = 0
        elif (
            bias.dtype is dtype
            and bias.shape == shape[-1:]
            and bias.is_cpu
            and bias.is_contiguous()
        ):
            bias_address = bias.data_ptr()
        else:
            return None
        out = x.new_empty(shape)
        call(addresses, x.data_ptr(), bias_address, 0, out.data_ptr())
        return out

    return run


def experts_block(
    library: ctypes.CDLL,
    first_x: Tensor,
    first_up: PackedWeight,
    first_down: PackedWeight,
    first_ids: Tensor,
    first_routing: Tensor,
    gate: str,
) -> Kernel | None:
    if first_ids.element_size() != 8 or first_routing.dtype not in FLOAT_TYPES:
        return None
    read_up, read_down = _address_reader(first_up.layout), _address_reader(first_down.layout)
    shape, (tokens, top_k) = (len(first_x), first_down.layout.rows), first_ids.shape
    call = experts_block_call(library, first_x.dtype, first_routing.dtype, tokens, top_k, gate)

    def run(
        x: Tensor, up: PackedWeight, down: PackedWeight, ids: Tensor, routing: Tensor, _: str
    ) -> Tensor | None:
        ups, downs = read_up(up), read_down(down)
        if ups is None or downs is None or not (ids.is_cpu and routing.is_cpu):
            return None
        x, ids, routing = x.contiguous(), ids.contiguous(), routing.contiguous()
        out = x.new_empty(shape)
        call(ups, downs, x.data_ptr(), routing.data_ptr(), ids.data_ptr(), out.data_ptr())
        return out

    return run


BINDERS: dict[str, Callable[..., Kernel | None]] = {
    "linear": linear,
    "head": linear,
    "experts_block": experts_block,
}
