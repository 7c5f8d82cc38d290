"""Dynamic int8 quantization of activations."""

import torch
from torch import Tensor

# The most int8 products that an int32 sum is sure to hold: one more -128 * -128 would overflow it.
LONGEST_INT32_SUM = (2**31 - 1) // 128**2


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize float32 [M, K] to int8 codes [M, K] and float32 scales [M].

    A scale is the row's largest magnitude over 127. Codes round to nearest, ties to even.
    A row with a NaN or an infinity gets codes of 0 and a NaN scale, so its results are NaN.
    """
    absmax = x.abs().amax(-1, keepdim=True)
    # Divide by a tensor: GPUs turn division by a number into a product, which rounds differently.
    scale = torch.where(absmax.isfinite(), absmax / torch.full_like(absmax, 127), torch.nan)
    codes = torch.where(scale > 0, x / scale, 0).round_().clamp_(-127, 127)
    return codes.to(torch.int8), scale.squeeze(-1)
