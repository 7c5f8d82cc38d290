"""What every call into the native library needs: type codes, layouts, threads and errors."""

import ctypes
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..formats import Layout, PackedWeight
from ..gates import GATES
from .interface import CExpertsBlock, CLayout, CProduct, packer

FLOAT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
TYPES = {**FLOAT_TYPES, torch.int8: 4}
SCALE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 2, "e8m0": 3, "compact": 5, "e4m3": 6}
OUT_OF_MEMORY = 1

_layouts: dict[object, CLayout] = {}
_forked = False
_pack_product, _pack_experts_block = packer(CProduct), packer(CExpertsBlock)


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def threads() -> int:
    """The number of threads that a kernel may use."""
    # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
    return 1 if _forked else torch.get_num_threads()


def describe(layout: Layout) -> int:
    """The address of the layout's C struct, which lives as long as the process."""
    described = _layouts.get(layout.key)
    if described is None:
        fmt = layout.format
        # Never replace an entry: another thread may already have passed its address to C.
        described = _layouts.setdefault(
            layout.key,
            CLayout(
                experts=layout.experts or 1,
                rows=layout.rows,
                columns=layout.columns,
                words=layout.words,
                groups=layout.groups,
                group_size=layout.group_size,
                bits=fmt.element.bits,
                exponent_bits=fmt.element.exponent_bits,
                twos_complement=fmt.is_twos_complement,
                code_offset=fmt.code_offset,
                int8_activations=fmt.activations == "int8",
                scale_type=SCALE_TYPES[fmt.scale_dtype],
            ),
        )
    return ctypes.addressof(described)


def describe_unpacked(weight: Tensor) -> int:
    """Like `describe`, for a float matrix or stack."""
    key = (weight.shape, weight.dtype)
    if key not in _layouts:
        sizes = (1, *weight.shape)[-3:]
        _layouts.setdefault(key, CLayout(*sizes, is_unpacked=1, float_type=TYPES[weight.dtype]))
    return ctypes.addressof(_layouts[key])


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def weight_fields(weight: PackedWeight) -> tuple[int, ...]:
    """The fields of `CWeight`."""
    return describe(weight.layout), *map(address, weight.tensors)


def check(status: int) -> None:
    """Raise the error that a native function's status stands for, if any."""
    if status == OUT_OF_MEMORY:
        raise MemoryError("A native kernel could not allocate its scratch memory.")
    if status:
        raise RuntimeError("A native kernel was given a tensor without data or a bad index.")


def product_call(
    library: ctypes.CDLL, dtype: torch.dtype, bias_dtype: torch.dtype, assignments: int, repeat: int
) -> Callable[[Sequence[int], int, int, int, int], None]:
    """`hfq_project` for these dtypes and sizes, as a function of the tensors' addresses.

    A weight is given as the fields of `CWeight`, and a missing tensor as 0.
    """
    project, fixed = library.hfq_project, (TYPES[dtype], TYPES[bias_dtype], assignments, repeat)

    def call(weight: Sequence[int], x: int, bias: int, ids: int, out: int) -> None:
        if status := project(_pack_product(*weight, x, bias, ids, out, *fixed, threads())):
            check(status)

    return call


def experts_block_call(
    library: ctypes.CDLL,
    dtype: torch.dtype,
    routing_dtype: torch.dtype,
    tokens: int,
    top_k: int,
    gate: str,
) -> Callable[[Sequence[int], Sequence[int], int, int, int, int], None]:
    """`hfq_experts_block` for these dtypes and sizes, as a function of the tensors' addresses."""
    block = library.hfq_experts_block
    fixed = TYPES[dtype], TYPES[routing_dtype], tokens, top_k, GATES[gate].number

    def call(
        up: Sequence[int], down: Sequence[int], x: int, routing: int, ids: int, out: int
    ) -> None:
        check(block(_pack_experts_block(*up, *down, x, routing, ids, out, *fixed, threads())))

    return call
