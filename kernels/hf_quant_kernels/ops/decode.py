"""A packed weight as floats: some of its rows, or all."""

from typing import Any

import torch
from torch import Tensor

from ..choose import find_kernel
from ..formats import Layout, PackedWeight
from .product import unflatten_rows
from .tracing import is_traced, op_without_gradient


def embedding(
    ids: Tensor, weight: PackedWeight, dtype: torch.dtype, backend: str = "auto"
) -> Tensor:
    """The decoded rows that `ids` name."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"Embedding ids must be int32 or int64, got {ids.dtype}.")
    if is_traced(ids):
        return _decode_op(ids, *weight.tensors, weight.layout.key, dtype, backend)
    return _decode(ids, weight, dtype, backend)


def dequantize(weight: PackedWeight, dtype: torch.dtype, backend: str = "auto") -> Tensor:
    """The whole weight, decoded."""
    if is_traced(weight.qweight):
        return _decode_op(None, *weight.tensors, weight.layout.key, dtype, backend)
    return _decode(None, weight, dtype, backend)


def _decode(ids: Tensor | None, weight: PackedWeight, dtype: torch.dtype, backend: str) -> Tensor:
    layout = weight.layout
    device = weight.qweight.device if ids is None else ids.device
    weight.check(device)
    if ids is None:
        kernel = find_kernel("dequantize", device, dtype, 1, layout, backend)
        return kernel(weight, dtype).contiguous()
    if layout.experts is not None:
        raise ValueError(f"embedding cannot take a weight of shape {layout.shape}.")
    if ids.numel() == 0:
        return torch.empty(*ids.shape, layout.columns, dtype=dtype, device=device)
    flat = ids.long().contiguous().view(-1)
    _check_ids(flat, layout.rows)
    kernel = find_kernel("embedding", device, dtype, len(flat), layout, backend)
    return unflatten_rows(kernel(flat, weight, dtype), ids.shape, layout.columns)


def _check_ids(ids: Tensor, rows: int) -> None:
    if ids.is_cuda:
        # Assert on the device, as torch's own embedding does: reading the ids would stall it.
        torch._assert_async(((ids >= 0) & (ids < rows)).all(), "embedding index out of range")
        return
    for extreme in map(int, ids.aminmax()):
        if not 0 <= extreme < rows:
            raise IndexError(f"Index {extreme} is out of range for an embedding of {rows} rows.")


def _decode_body(
    ids: Tensor | None,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    column_scale: Tensor | None,
    layout: str,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    weight = PackedWeight(Layout.from_key(layout), qweight, scales, zeros, column_scale)
    return _decode(ids, weight, dtype, backend)


def _decode_fake(ids: Tensor | None, qweight: Tensor, *rest: Any) -> Tensor:
    *_, key, dtype, _ = rest
    layout = Layout.from_key(key)
    shape = layout.shape if ids is None else (*ids.shape, layout.columns)
    return qweight.new_empty(shape, dtype=dtype)


_decode_op = op_without_gradient("packed_decode", _decode_body, _decode_fake)
