"""The gradient codec, on which the DeepSpeed operators and the gradient exchange are built.

It quantizes each row of a matrix as one group; `reference/gradient_codec.py` defines how. Callers
check the arguments. No result has a gradient, and no argument is changed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..choose import find_kernel
from ..formats.gradient_codec import param_count
from .tracing import op_without_gradient


class Quantized(NamedTuple):
    codes: Tensor  # int8 [groups, size * bits / 8]
    params: Tensor  # float32 [groups, 1 or 2]
    error: Tensor | None = None  # what to feed back in the next call


class GradientCodec(NamedTuple):
    """The settings of the codec, with its three operations as methods."""

    bits: int
    mode: str
    backend: str = "auto"

    def quantize(
        self, x: Tensor, order: Tensor | None = None, error: Tensor | None = None, beta: float = 0
    ) -> Quantized:
        error = None if error is None else error.detach()
        return Quantized(*_quantize_op(x.detach(), order, error, beta, *self))

    def dequantize(self, codes: Tensor, params: Tensor, dtype: torch.dtype) -> Tensor:
        return _dequantize_op(codes, params.detach(), dtype, *self)

    def reduce(
        self,
        codes: Tensor,
        params: Tensor,
        pieces: int,
        groups: int,
        dtype: torch.dtype,
        error: Tensor | None = None,
        beta: float = 0,
    ) -> Quantized:
        error = None if error is None else error.detach()
        results = _reduce_op(codes, params.detach(), pieces, groups, dtype, error, beta, *self)
        return Quantized(*results)


def _run(op: str, dtype: torch.dtype, backend: str, first: Tensor, *rest: object) -> Any:
    kernel = find_kernel(op, first.device, dtype, 1, None, backend)  # one choice for all sizes
    others = (each.contiguous() if isinstance(each, Tensor) else each for each in rest)
    return kernel(first.contiguous(), *others)


def _quantize(
    x: Tensor,
    order: Tensor | None,
    error: Tensor | None,
    beta: float,
    bits: int,
    mode: str,
    backend: str,
) -> list[Tensor]:
    return _run("group_quantize", x.dtype, backend, x, order, error, beta, bits, mode)


def _dequantize(
    codes: Tensor, params: Tensor, dtype: torch.dtype, bits: int, mode: str, backend: str
) -> Tensor:
    return _run("group_dequantize", dtype, backend, codes, params, dtype, bits, mode)


def _reduce(
    codes: Tensor,
    params: Tensor,
    pieces: int,
    groups: int,
    dtype: torch.dtype,
    error: Tensor | None,
    beta: float,
    bits: int,
    mode: str,
    backend: str,
) -> list[Tensor]:
    arguments = (codes, params, pieces, groups, dtype, error, beta, bits, mode)
    return _run("group_reduce", dtype, backend, *arguments)


def _empty(like: Tensor, groups: int, width: int, error: Tensor | None, mode: str) -> list[Tensor]:
    codes = like.new_empty((groups, width), dtype=torch.int8)
    params = like.new_empty((groups, param_count(mode)), dtype=torch.float32)
    return [codes, params] if error is None else [codes, params, error.new_empty(error.shape)]


_quantize_op = op_without_gradient(
    "group_quantize",
    _quantize,
    lambda x, order, error, beta, bits, mode, backend: _empty(
        x, (x if order is None else order).shape[0], x.shape[1] * bits // 8, error, mode
    ),
)
_dequantize_op = op_without_gradient(
    "group_dequantize",
    _dequantize,
    lambda codes, params, dtype, bits, mode, backend: codes.new_empty(
        (codes.shape[0], codes.shape[1] * 8 // bits), dtype=dtype
    ),
)
_reduce_op = op_without_gradient(
    "group_reduce",
    _reduce,
    lambda codes, params, pieces, groups, dtype, error, beta, bits, mode, backend: _empty(
        codes, groups, codes.numel() // (pieces * groups), error, mode
    ),
)
