"""The kernels, as calls into the native library. The operators have checked every size."""

import ctypes
import os

import torch
from torch import Tensor

from ..formats import Format, Layout, PackedWeight
from ..reference import matmul
from .bindings import CGroupedMatmul, CLayout, CWeight

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 4}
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


def _threads() -> int:
    # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
    return 1 if _forked else torch.get_num_threads()


def _describe(layout: Layout) -> int:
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


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _weight(weight: PackedWeight) -> CWeight:
    return CWeight(_describe(weight.layout), *map(_address, weight.tensors))


def _check(status: int) -> None:
    if status == OUT_OF_MEMORY:
        raise MemoryError("A native kernel could not allocate its scratch memory.")
    if status:
        raise RuntimeError("A native kernel was given a tensor without data or a bad index.")


class NativeKernels:
    """Each method is the kernel of its name, on one build of the library."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        return self.experts(x, weight, None, bias)

    head = linear

    def experts(
        self, x: Tensor, weight: PackedWeight, expert_ids: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        layout, qweight, scales, zeros, column_scale = weight
        tokens = x.shape[0]
        slots = tokens if expert_ids is None else expert_ids.shape[0]
        if bias is not None and bias.dtype is not x.dtype:
            bias = bias.float()
        out = x.new_empty((slots, layout.rows))
        status = self._library.hfq_project(
            _describe(layout),
            qweight.data_ptr(),
            scales.data_ptr(),
            _address(zeros),
            _address(column_scale),
            x.data_ptr(),
            TYPES[x.dtype],
            _address(expert_ids),
            slots,
            slots // tokens,
            _address(bias),
            0 if bias is None else TYPES[bias.dtype],
            out.data_ptr(),
            _threads(),
        )
        _check(status)
        return out

    def experts_block(
        self,
        x: Tensor,
        up: PackedWeight,
        down: PackedWeight,
        expert_ids: Tensor,
        routing: Tensor,
        gate: str,
    ) -> Tensor:
        routing = routing.float()
        out = x.new_empty((x.shape[0], down.layout.rows))
        status = self._library.hfq_experts_block(
            _weight(up),
            _weight(down),
            x.data_ptr(),
            TYPES[x.dtype],
            expert_ids.data_ptr(),
            routing.data_ptr(),
            *expert_ids.shape,
            GATES[gate],
            out.data_ptr(),
            _threads(),
        )
        _check(status)
        return out

    def embedding(self, ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        return self._decode(weight, ids, (len(ids), weight.layout.columns), dtype)

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        return self._decode(weight, None, weight.layout.shape, dtype)

    def _decode(
        self, weight: PackedWeight, ids: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        out = weight.qweight.new_empty(shape, dtype=dtype)
        rows = out.shape[:-1].numel()
        _check(
            self._library.hfq_decode(
                _weight(weight), _address(ids), rows, out.data_ptr(), TYPES[dtype], _threads()
            )
        )
        return out

    def input_gradient(self, grad: Tensor, weight: PackedWeight, ids: Tensor | None) -> Tensor:
        return matmul.input_gradient(grad, weight, ids, decode=self.dequantize)

    def quant_gmm(
        self,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        offset: Tensor | None,
        per_token_scale: Tensor | None,
        bias: Tensor | None,
        group_list: Tensor,
        cumulative: bool,
        output_dtype: torch.dtype,
        act_type: int,
    ) -> Tensor:
        experts, columns, rows = weight.shape
        out = x.new_empty((len(x), rows), dtype=output_dtype)
        tensors = (x, weight, scale.float(), offset, per_token_scale, bias, group_list, out)
        sizes = (len(x), columns, rows, experts, *weight.stride())
        problem = CGroupedMatmul(
            *map(_address, tensors), *sizes, cumulative, TYPES[output_dtype], act_type
        )
        _check(self._library.hfq_grouped_matmul(problem, _threads()))
        return out

    def fit_grids(
        self, groups: Tensor, fmt: Format, starts: tuple[tuple[float, float], ...], rounds: int
    ) -> tuple[Tensor, Tensor]:
        element = fmt.element
        factors = groups.new_tensor(starts)
        scales, offsets = groups.new_empty(2, len(groups))
        status = self._library.hfq_fit_grids(
            groups.data_ptr(),
            *groups.shape,
            *fmt.value_range,
            element.mantissa_bits if element.is_float else -1,
            2.0 ** (1 - element.exponent_bias) if element.is_float else 0,
            factors.data_ptr(),
            len(starts),
            rounds,
            scales.data_ptr(),
            offsets.data_ptr(),
            _threads(),
        )
        _check(status)
        return scales, offsets
