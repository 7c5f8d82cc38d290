"""DeepSpeed's fake quantization: float32 rows rounded to a grid of their own, in plain PyTorch.

To match DeepSpeed to the last bit, keep the order of the operations, and keep adding the margin in
float64.
"""

from torch import Tensor

MARGIN = 1e-5  # added to each range, so that none is zero


def round_symmetric(x: Tensor, bits: int, noise: Tensor | None) -> Tensor:
    """Round to nearest, or stochastically with `noise`, which is uniform in [0, 1)."""
    gain = (2**bits / (2 * x.abs().amax(1, keepdim=True).double() + MARGIN)).float()
    scaled, top = x * gain, 2 ** (bits - 1)
    if noise is None:
        return scaled.round().clamp(-top, top - 1) * gain.reciprocal()
    return _round_stochastically(scaled.abs(), noise).copysign(scaled).clamp(-top, top - 1) / gain


def round_asymmetric(x: Tensor, bits: int, noise: Tensor | None) -> Tensor:
    low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    step = (((high - low).double() + MARGIN) / 2**bits).float()
    if noise is None:  # ties go up, and nothing is clamped, so there are 2**bits + 1 levels
        scaled = (x - low) * step.reciprocal()
        whole = scaled.floor()
        return (whole + (scaled - whole >= 0.5)) * step + low
    return _round_stochastically((x - low) / step, noise).clamp(max=2**bits - 1) * step + low


def _round_stochastically(scaled: Tensor, noise: Tensor) -> Tensor:
    """Round up with the probability of the fraction.

    `floor(scaled + noise)` would round the sum first, and so be biased where `scaled` is large.
    """
    whole = scaled.floor()
    return whole + (noise < scaled - whole)
