"""Checks that a block's tensors fit together. Kernels index them unchecked."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks import ClampedGate, DecoderLayer, Mlp, Moe, Norm, Projection, Router
from ..formats import PackedWeight
from ..gates import GATES
from ..implementation import NotFusable, require

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def weights_of(block: Any) -> Iterator[PackedWeight | Tensor]:
    """Every packed weight and every float tensor within a block."""
    if isinstance(block, PackedWeight | Tensor):
        yield block
    elif isinstance(block, tuple | list):
        for part in block:
            yield from weights_of(part)


def is_plain_float(tensor: Tensor, device: torch.device) -> bool:
    """Whether a kernel on `device` can read the tensor's numbers at its address."""
    is_plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
    is_dense = is_plain and tensor.layout is torch.strided
    return is_dense and tensor.dtype in FLOAT_DTYPES and tensor.device == device


def check_memory(block: Any, device: torch.device) -> None:
    for weight in weights_of(block):
        if isinstance(weight, PackedWeight):
            try:
                weight.check(device)
            except (ValueError, RuntimeError) as error:
                raise NotFusable(f"a packed weight cannot be read: {error}") from None
        else:
            require(
                is_plain_float(weight, device) and weight.is_contiguous() and weight.data_ptr(),
                f"a weight is not a plain, contiguous float tensor on {device}",
            )


def check_input(x: Tensor, width: int, dtype: torch.dtype, device: torch.device) -> None:
    """Refuse an input that a block was not prepared for. Kernels take no empty one either."""
    require(
        x.shape[-1] == width and x.dtype is dtype and x.device == device and x.numel(),
        "the input is empty, or not of the kind that the block was prepared for",
    )


def _fit(condition: object) -> None:
    require(condition, "the shapes of its weights do not fit together")


def _joined_rows(matrices: Sequence[Projection], columns: int, stack: tuple[int, ...] = ()) -> int:
    for matrix in matrices:
        shape = matrix.shape
        _fit(len(shape) == len(stack) + 2 and shape == (*stack, shape[-2], columns))
        _fit(matrix.bias is None or matrix.bias.shape == shape[:-1])
    return sum(matrix.shape[-2] for matrix in matrices)


def _check_norm(norm: Norm | None, *sizes: int) -> None:
    _fit(norm is None or norm.weight.shape in [(size,) for size in sizes])


def _check_mlp(mlp: Mlp, width: int, stack: tuple[int, ...] = ()) -> None:
    is_known = isinstance(mlp.gate, ClampedGate) or mlp.gate in GATES
    require(is_known, f"no kernel has the activation function {mlp.gate!r}")
    both_halves = _joined_rows(mlp.up, width, stack)
    _fit(len(mlp.up) in (1, 2) and both_halves % 2 == 0)
    _fit(_joined_rows([mlp.down], both_halves // 2, stack) == width)


def _check_router(router: Router, experts: int) -> None:
    groups, top_groups = router.groups, router.top_groups
    _fit(router.choice_bias is None or router.choice_bias.shape == (experts,))
    _fit(1 <= top_groups <= groups and experts % groups == 0)
    _fit(1 <= router.top_k <= top_groups * experts // groups)
    _fit(top_groups == groups or experts // groups >= 2)


def check_feed_forward(block: Mlp | Moe, width: int) -> None:
    if isinstance(block, Mlp):
        return _check_mlp(block, width)
    experts = _joined_rows([block.router.projection], width)
    _check_router(block.router, experts)
    _check_mlp(block.experts, width, (experts,))
    if block.shared:
        _check_mlp(block.shared, width)
    _fit(block.shared_gate is None or _joined_rows([block.shared_gate], width) == 1)


def check_layer(layer: DecoderLayer, width: int) -> None:
    heads, sinks = layer.heads, layer.scoring.sinks
    query_width, key_width = heads.query_heads * heads.size, heads.key_heads * heads.size
    _fit(query_width > 0 and key_width > 0 and heads.query_heads % heads.key_heads == 0)
    _fit(len(layer.qkv) in (1, 3) and _joined_rows(layer.qkv, width) == query_width + 2 * key_width)
    _fit(_joined_rows([layer.output], query_width) == width)
    _fit(sinks is None or sinks.shape == (heads.query_heads,))
    _check_norm(heads.query_norm, heads.size, query_width)
    _check_norm(heads.key_norm, heads.size, key_width)
    for norm in (layer.before_attention, layer.after_attention, layer.before_mlp, layer.after_mlp):
        _check_norm(norm, width)
    check_feed_forward(layer.mlp, width)


def is_readable_mask(mask: object, shape: tuple[int, int, int, int], device: torch.device) -> bool:
    """Whether a kernel can take this as the mask for scores of [batch, heads, tokens, keys]."""
    if type(mask) is not Tensor or mask.layout is not torch.strided:
        return False
    if mask.dim() != 4 or mask.device != device:
        return False
    *leading, keys = mask.shape
    return (
        (mask.dtype is torch.bool or mask.dtype in FLOAT_DTYPES)
        and keys == shape[3]
        and (keys == 1 or mask.stride(3) == 1)
        and all(size in (1, wanted) for size, wanted in zip(leading, shape, strict=False))
    )
