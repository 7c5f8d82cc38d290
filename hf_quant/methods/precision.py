"""Rounding a grid's scales and zeros to the precision in which a format stores them.

Scales and zeros are float32 [..., rows, groups].
"""

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format, compact, nvfp4
from hf_quant_kernels.formats.elements import encode_float
from hf_quant_kernels.formats.microscaling import encode_e8m0
from hf_quant_kernels.formats.table import SCALE_DTYPES
from hf_quant_kernels.formats.weight import as_bytes

# Rounding a scale to a byte may shorten the grid by this many steps. Beyond that it is rounded up,
# since clipping a group's largest weights costs more than a slightly coarser grid.
MOST_CLIPPED_STEPS = 0.25
SMALLEST_ROW_SCALE = 2.0**-126  # a device may flush a subnormal number to zero


def zero_range(fmt: Format) -> tuple[float, float]:
    """The lowest and the highest zero that the format stores to well within a step."""
    if fmt.is_compact:
        return 0, compact.LARGEST_BYTE * compact.zero_step(fmt.element.bits)
    highest = fmt.value_range[1]
    return -highest, 2 * highest


def stored_numbers(
    scales: Tensor, zeros: Tensor | None, fmt: Format, row_scale: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The `scales` and `zeros` tensors of a packed weight. NVFP4 needs its `row_scale`."""
    if fmt.is_nvfp4:
        assert row_scale is not None
        scale_bytes = encode_float(scales / row_scale, nvfp4.SCALE_ELEMENT)
        return nvfp4.join_scales(scale_bytes, row_scale), None
    if fmt.is_compact and zeros is not None:
        multiples, row_scale, zero_steps = _to_bytes(scales, zeros, fmt)
        return compact.join_scales(multiples, row_scale), zero_steps.to(torch.uint8)
    stored = encode_e8m0(scales) if fmt.is_mx else _to_float(scales, fmt)
    return as_bytes(stored), None if zeros is None else as_bytes(zeros.half())


def as_stored(scales: Tensor, zeros: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    """The scales and zeros that storing these would give back. Storing the result changes nothing.

    A fixed format's scales must already be among its own, as MX's are powers of two.
    """
    if fmt.is_compact:
        multiples, row_scale, zero_steps = _to_bytes(scales, zeros, fmt)
        return multiples * row_scale, zero_steps * compact.zero_step(fmt.element.bits)
    return scales if fmt.is_fixed else _to_float(scales, fmt).float(), zeros.half().float()


def _to_float(scales: Tensor, fmt: Format) -> Tensor:
    dtype = SCALE_DTYPES[fmt.scale_dtype]
    return scales.clamp(max=torch.finfo(dtype).max).to(dtype)


def _to_bytes(scales: Tensor, zeros: Tensor, fmt: Format) -> tuple[Tensor, Tensor, Tensor]:
    """The groups' scale bytes, the row scale, and the groups' zero bytes, all as float32."""
    top = fmt.value_range[1]
    largest = scales.amax(-1, keepdim=True)
    row_scale = (largest / compact.LARGEST_BYTE).clamp_(min=SMALLEST_ROW_SCALE).bfloat16().float()
    exact = scales / row_scale
    least = (exact * (1 - MOST_CLIPPED_STEPS / top)).ceil_()
    multiples = torch.maximum(exact.round(), least).clamp_(max=compact.LARGEST_BYTE)
    # The largest scale takes the largest byte, so that rounding again finds the same row scale.
    is_largest = (scales == largest) & (row_scale > SMALLEST_ROW_SCALE)
    multiples.masked_fill_(is_largest, compact.LARGEST_BYTE)
    # The zero moves so that the middle of the grid stays where it was fitted.
    ratio = torch.where(multiples > 0, exact / multiples, 1)
    moved = (zeros - top / 2).mul_(ratio).add_(top / 2)
    zero_steps = moved.div_(compact.zero_step(fmt.element.bits)).round_()
    return multiples, row_scale, zero_steps.clamp_(0, compact.LARGEST_BYTE)
