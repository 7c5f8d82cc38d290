"""MXFP6 and MXFP4 operators, with the signatures of vLLM's wrappers around AMD Quark."""

import torch
from torch import Tensor

from ..checks import require_choice, require_one_device, require_shape, require_tensors
from ..choose import find_kernel, require_backend
from ..formats.elements import FP4, FP6_E2M3, FP6_E3M2, Element
from ..formats.microscaling import BLOCK_SIZE, SCALE_MODES
from .tracing import require_no_forward_mode

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP6_ELEMENTS = {element.name: element for element in (FP6_E3M2, FP6_E2M3)}


def quant_dequant_mxfp6(
    x: Tensor, quant_dtype: str, scale_calculation_mode: str = "even", *, backend: str = "auto"
) -> Tensor:
    """`x` rounded to "fp6_e3m2" or "fp6_e2m3", in blocks of 32 along its last dimension.

    The mode is "even" or "floor". Shape and dtype are kept, and gradients pass straight through.
    """
    require_tensors(x=x)
    return _round_fp6(x, quant_dtype, scale_calculation_mode, backend=backend)


def quant_dequant_mxfp4(
    x: Tensor, scale_calculation_mode: str = "even", *, backend: str = "auto"
) -> Tensor:
    """`quant_dequant_mxfp6` for 4-bit elements."""
    require_tensors(x=x)
    return _round_fp4(x, scale_calculation_mode, backend=backend)


def dequant_mxfp6(
    x: Tensor, scale: Tensor, float_dtype: torch.dtype, quant_dtype: str, *, backend: str = "auto"
) -> Tensor:
    """Packed uint8 [..., 3 * K / 4] and E8M0 bytes [..., K / 32] to `float_dtype` [..., K]."""
    _check_decode_types(x, scale, float_dtype)
    return _decode_fp6(x, scale, float_dtype, quant_dtype, backend=backend)


def dequant_mxfp4(
    x: Tensor, scale: Tensor, float_dtype: torch.dtype, *, backend: str = "auto"
) -> Tensor:
    """Packed uint8 [..., K / 2] and E8M0 bytes [..., K / 32] to `float_dtype` [..., K]."""
    _check_decode_types(x, scale, float_dtype)
    return _decode_fp4(x, scale, float_dtype, backend=backend)


def _fp6(quant_dtype: str) -> Element:
    require_choice("quant_dtype", quant_dtype, tuple(FP6_ELEMENTS))
    return FP6_ELEMENTS[quant_dtype]


def _round(x: Tensor, element: Element, mode: str, backend: str, fake: bool = False) -> Tensor:
    require_tensors(x=x)
    require_backend(backend)
    require_no_forward_mode()
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x must be float32, float16 or bfloat16, got {x.dtype}.")
    if mode not in SCALE_MODES:
        raise NotImplementedError(
            f"scale_calculation_mode must be one of {SCALE_MODES}, got {mode!r}."
        )
    if fake or x.numel() == 0:
        return x.new_empty(x.shape)
    matrix = _as_matrix(x)
    kernel = find_kernel("mx_quant_dequant", x.device, x.dtype, len(matrix), None, backend)
    # Detached, because autograd forbids changing in place a view that a custom op returns.
    return kernel(matrix, element, mode).view(x.shape).detach()


def _decode(
    x: Tensor, scale: Tensor, dtype: torch.dtype, element: Element, backend: str, fake: bool = False
) -> Tensor:
    _check_decode_types(x, scale, dtype)
    require_one_device(x=x, scale=scale)
    require_backend(backend)
    block_bytes = BLOCK_SIZE * element.bits // 8
    if x.dim() == 0 or x.shape[-1] % block_bytes:
        raise ValueError(
            f"The last dimension of x must hold whole {element.name} blocks of {block_bytes} "
            f"bytes, got shape {tuple(x.shape)}."
        )
    leading, blocks = x.shape[:-1], x.shape[-1] // block_bytes
    require_shape("scale", scale, (*leading, blocks))
    shape = (*leading, blocks * BLOCK_SIZE)
    if fake or x.numel() == 0:
        return x.new_empty(shape, dtype=dtype)
    kernel = find_kernel("mx_dequant", x.device, dtype, leading.numel(), None, backend)
    return kernel(_as_matrix(x), _as_matrix(scale), dtype, element).view(shape)


def _check_decode_types(x: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
    require_tensors(x=x, scale=scale)
    require_choice("float_dtype", dtype, FLOAT_DTYPES)
    if x.dtype != torch.uint8 or scale.dtype != torch.uint8:
        raise TypeError(f"x and scale must be uint8, got {x.dtype} and {scale.dtype}.")


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1).contiguous()


@torch.library.custom_op("hf_quant::quant_dequant_mxfp6", mutates_args=())
def _round_fp6(
    x: Tensor, quant_dtype: str, scale_calculation_mode: str = "even", *, backend: str = "auto"
) -> Tensor:
    return _round(x, _fp6(quant_dtype), scale_calculation_mode, backend)


@_round_fp6.register_fake
def _(
    x: Tensor, quant_dtype: str, scale_calculation_mode: str = "even", *, backend: str = "auto"
) -> Tensor:
    return _round(x, _fp6(quant_dtype), scale_calculation_mode, backend, fake=True)


@torch.library.custom_op("hf_quant::quant_dequant_mxfp4", mutates_args=())
def _round_fp4(x: Tensor, scale_calculation_mode: str = "even", *, backend: str = "auto") -> Tensor:
    return _round(x, FP4, scale_calculation_mode, backend)


@_round_fp4.register_fake
def _(x: Tensor, scale_calculation_mode: str = "even", *, backend: str = "auto") -> Tensor:
    return _round(x, FP4, scale_calculation_mode, backend, fake=True)


@torch.library.custom_op("hf_quant::dequant_mxfp6", mutates_args=())
def _decode_fp6(
    x: Tensor, scale: Tensor, float_dtype: torch.dtype, quant_dtype: str, *, backend: str = "auto"
) -> Tensor:
    return _decode(x, scale, float_dtype, _fp6(quant_dtype), backend)


@_decode_fp6.register_fake
def _(
    x: Tensor, scale: Tensor, float_dtype: torch.dtype, quant_dtype: str, *, backend: str = "auto"
) -> Tensor:
    return _decode(x, scale, float_dtype, _fp6(quant_dtype), backend, fake=True)


@torch.library.custom_op("hf_quant::dequant_mxfp4", mutates_args=())
def _decode_fp4(
    x: Tensor, scale: Tensor, float_dtype: torch.dtype, *, backend: str = "auto"
) -> Tensor:
    return _decode(x, scale, float_dtype, FP4, backend)


@_decode_fp4.register_fake
def _(x: Tensor, scale: Tensor, float_dtype: torch.dtype, *, backend: str = "auto") -> Tensor:
    return _decode(x, scale, float_dtype, FP4, backend, fake=True)


# The rounding counts as the identity: the gradient of x is that of the result.
_round_fp6.register_autograd(lambda ctx, grad: (grad, None, None))
_round_fp4.register_autograd(lambda ctx, grad: (grad, None))
