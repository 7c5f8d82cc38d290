"""DeepSpeed's fake quantization: float32 rows rounded to a grid of their own, in plain PyTorch.

The order of the operations, and the float64 around the margin, decide the last bit.
"""

from torch import Tensor

MARGIN = 1e-5  # added to each range, so that none is zero


def round_symmetric(x: Tensor, bits: int, noise: Tensor | None) -> Tensor:
    """To nearest, or stochastically with `noise`, which is uniform in [0, 1)."""
    gain = (2**bits / (2 * x.abs().amax(1, keepdim=True).double() + MARGIN)).float()
    scaled, top = x * gain, 2 ** (bits - 1)
    if noise is None:
        return scaled.round().clamp(-top, top - 1) * gain.reciprocal()
    return _round_up_if(scaled.abs(), noise).copysign(scaled).clamp(-top, top - 1) / gain


def round_asymmetric(x: Tensor, bits: int, noise: Tensor | None) -> Tensor:
    low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    step = (((high - low).double() + MARGIN) / 2**bits).float()
    if noise is None:  # ties go up, and nothing is clamped, so there are 2**bits + 1 levels
        scaled = (x - low) * step.reciprocal()
        whole = scaled.floor()
        return (whole + (scaled - whole >= 0.5)) * step + low
    return _round_up_if((x - low) / step, noise).clamp(max=2**bits - 1) * step + low


def _round_up_if(scaled: Tensor, noise: Tensor) -> Tensor:
    """floor(scaled + noise) would round the sum, and so be biased where `scaled` is large."""
    whole = scaled.floor()
    return whole + (noise < scaled - whole)
