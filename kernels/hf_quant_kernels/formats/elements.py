"""What one code means: small integers and small floats."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Element:
    """An integer of `bits` bits or, given `exponent_bits`, a float: sign, exponent, mantissa.

    Floats have no infinity and no NaN. The two codes that float8_e4m3fn keeps for NaN lie past
    `largest`, so they are never written; they decode by the common rule, as 480 and -480.
    """

    name: str
    bits: int
    largest: float
    exponent_bits: int = 0

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def exponent_bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    def float_values(self) -> list[float]:
        """The value of every code of a float element, in code order."""
        steps = 1 << self.mantissa_bits
        magnitudes = [
            2.0 ** (max(exponent, 1) - self.exponent_bias) * (min(exponent, 1) + mantissa / steps)
            for exponent in range(1 << self.exponent_bits)
            for mantissa in range(steps)
        ]
        return magnitudes + [-magnitude for magnitude in magnitudes]


def integer(bits: int) -> Element:
    return Element(f"int{bits}", bits, largest=(1 << (bits - 1)) - 1)


FP4 = Element("fp4", 4, largest=6.0, exponent_bits=2)
FP6_E2M3 = Element("fp6_e2m3", 6, largest=7.5, exponent_bits=2)
FP6_E3M2 = Element("fp6_e3m2", 6, largest=28.0, exponent_bits=3)
FP8_E4M3 = Element("fp8_e4m3", 8, largest=448.0, exponent_bits=4)


def power_of_two(exponent: Tensor) -> Tensor:
    """2 ** exponent for int32 exponents of -126 to 127, exact on every device."""
    return ((exponent + 127) << 23).view(torch.float32)


def encode_float(x: Tensor, element: Element, ties_away: bool = False) -> Tensor:
    """The nearest uint8 codes to finite float32 values.

    Ties go to the even code, or with `ties_away` away from zero. Values past the largest saturate,
    and a negative zero is never written.
    """
    magnitude = x.abs().clamp_(max=element.largest)
    lowest = 1 - element.exponent_bias
    exponent = ((magnitude.view(torch.int32) >> 23) - 127).clamp_(min=lowest)
    steps = magnitude * power_of_two(element.mantissa_bits - exponent)
    rounded = steps.floor() + (steps.frac() >= 0.5) if ties_away else steps.round_()
    # A mantissa that rounds up to the next power of two carries into the exponent by itself.
    codes = (((exponent - lowest) << element.mantissa_bits) + rounded.int()).to(torch.uint8)
    negative = (x < 0) & (codes != 0)
    return codes | (negative.to(torch.uint8) << (element.bits - 1))


def round_float(x: Tensor, element: Element) -> Tensor:
    """The values of `encode_float`'s codes, in fewer passes. This overwrites the float32 `x`."""
    x.clamp_(-element.largest, element.largest)
    # Adding a number whose last place is the element's step rounds to that step, ties to even.
    # Taking it away again is exact, and leaves every zero positive.
    binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    binade.clamp_(min=2.0 ** (1 - element.exponent_bias))
    rounder = binade.mul_(1.5 * 2.0 ** (23 - element.mantissa_bits))
    return x.add_(rounder).sub_(rounder)


def decode_float(codes: Tensor, element: Element) -> Tensor:
    """The float32 values of uint8 codes."""
    values = torch.tensor(element.float_values(), dtype=torch.float32, device="cpu")
    values = values.to(codes.device, non_blocking=codes.is_cuda)  # a plain copy waits for the GPU
    return values.index_select(0, codes.flatten().int()).view(codes.shape)
