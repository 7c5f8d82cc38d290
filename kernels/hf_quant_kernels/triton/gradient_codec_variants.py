"""The settings that make Triton compile a separate kernel for the gradient codec, and small test
inputs that reach that same kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..selfcheck import sample_arguments
from .code import tile_for

TILE = 2048  # values in a program: at 4 bits, each of 128 threads stores 64 bits
UNALIGNED_TILE = 512  # smaller, as each unaligned value needs registers for its own address


class CodecSettings(NamedTuple):
    bits: int = 4
    mode: str = "symmetric"
    size: int = 64  # a group's size, cut down to one that compiles to the same kernel
    error_dtype: torch.dtype | None = None
    is_ordered: bool = False
    is_regrouped: bool = False  # a sum's groups differ in size from those of its pieces

    @property
    def tile(self) -> tuple[int, int]:
        values = UNALIGNED_TILE if self.size % 32 else TILE
        columns = min(tile_for(self.size), values)
        return values // columns, columns


def _settings(
    bits: int, mode: str, size: int, error: Tensor | None = None, **flags: bool
) -> CodecSettings:
    size = min(size, 2 * TILE + 32 + size % 32)  # this keeps the values' and codes' alignment
    return CodecSettings(bits, mode, size, None if error is None else error.dtype, **flags)


def _quantize_settings(
    x: Tensor, order: Tensor | None, error: Tensor | None, beta: float, bits: int, mode: str
) -> CodecSettings:
    return _settings(bits, mode, x.shape[1], error, is_ordered=order is not None)


def _dequantize_settings(codes: Tensor, *rest: Any) -> CodecSettings:
    bits, mode = rest[-2:]
    return _settings(bits, mode, codes.shape[1] * 8 // bits)


def _reduce_settings(codes: Tensor, *rest: Any) -> CodecSettings:
    _, pieces, groups, _, error, _, bits, mode = rest
    size = codes.numel() * 8 // (bits * pieces * groups)
    return _settings(bits, mode, size, error, is_regrouped=len(codes) != pieces * groups)


READ_GROUP_SETTINGS: dict[str, Callable[..., CodecSettings]] = {
    "group_quantize": _quantize_settings,
    "group_dequantize": _dequantize_settings,
    "group_reduce": _reduce_settings,
}


def small_group_arguments(op: str, dtype: torch.dtype, settings: CodecSettings) -> tuple[Any, ...]:
    """Seeded CPU arguments for more than one program."""
    keywords: dict[str, Any] = {"bits": settings.bits, "mode": settings.mode, "size": settings.size}
    if op == "group_quantize":
        keywords |= {"error_dtype": settings.error_dtype, "is_ordered": settings.is_ordered}
    elif op == "group_reduce":
        keywords |= {"error_dtype": settings.error_dtype, "is_regrouped": settings.is_regrouped}
    return sample_arguments(op, None, dtype, settings.tile[0] // 2 * 2 + 2, **keywords)
