"""What every call into the native library needs: type codes, layouts, threads and errors."""

import ctypes
import os

import torch

from ..formats import Layout
from .bindings import CLayout

FLOAT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
TYPES = {**FLOAT_TYPES, torch.int8: 4}
SCALE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 2, "e8m0": 3}
GATES = {"relu": 1, "gelu_tanh": 2, "gelu": 3, "silu": 5}
OUT_OF_MEMORY = 1

_layouts: dict[str, CLayout] = {}
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def threads() -> int:
    # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
    return 1 if _forked else torch.get_num_threads()


def describe(layout: Layout) -> int:
    """The address of the layout as C reads it."""
    described = _layouts.get(layout.key)
    if described is None:
        fmt = layout.format
        # setdefault: the one that another thread has handed to C must stay alive.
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


def check(status: int) -> None:
    if status == OUT_OF_MEMORY:
        raise MemoryError("A native kernel could not allocate its scratch memory.")
    if status:
        raise RuntimeError("A native kernel was given a tensor without data or a bad index.")
