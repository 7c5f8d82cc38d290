"""Textbook rounding: a group's grid spans its extremes, and a weight takes the nearest code."""

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format, Layout
from hf_quant_kernels.formats.elements import encode_float
from hf_quant_kernels.formats.microscaling import block_scale, decode_e8m0

from . import e4m3_scales
from .grid import Columns, Grid, Method


def mx_scale(absmax: Tensor, fmt: Format, mode: str) -> Tensor:
    # Byte 0 is a subnormal, which a device may flush to zero; Quark never writes it either.
    return decode_e8m0(block_scale(absmax, fmt.element, mode).clamp_(min=1))


def min_max_grid(groups: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    """Scales and zeros. Each range is widened to include 0, so the zero point is a valid code."""
    low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
    highest = torch.full_like(high, fmt.value_range[1])  # GPUs divide by a scalar inexactly
    if fmt.symmetric:
        absmax = torch.maximum(-low, high).abs_()
        scale = mx_scale(absmax, fmt, "even") if fmt.is_mx else absmax / highest
        return scale, torch.zeros_like(low)
    scale = (high - low) / highest
    return scale, torch.where(scale > 0, low.abs() / scale, 0)


class Nearest(Method):
    def fit(self, matrix: Tensor, layout: Layout, columns: Columns | None = None) -> Grid:
        if layout.format.is_nvfp4:
            scale = e4m3_scales.matrix_scale(matrix, self.portable, self.peak)
            return e4m3_scales.fit(matrix, layout, scale)
        return super().fit(matrix, layout, columns)

    def fit_groups(self, groups: Tensor, importance: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        scale, zero = min_max_grid(groups, fmt)
        return scale, zero.round_() if self.portable else zero


class Fp6Llm(Method):
    """FP6-LLM's rounding, bit for bit: ties go away from zero, on the scale before it is stored."""

    def fit_groups(self, groups: Tensor, importance: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        scale, zero = min_max_grid(groups, fmt)
        return torch.where(scale > 0, scale, 1), zero

    def encode(self, groups: Tensor, scales: Tensor, zeros: Tensor | None, fmt: Format) -> Tensor:
        exact_scales, _ = min_max_grid(groups, fmt)
        values = groups / torch.where(exact_scales > 0, exact_scales, 1).unsqueeze(-1)
        # FP6-LLM rounds subnormals by adding the smallest normal, which drops their lowest bits.
        size = values.abs()
        values = torch.where(size < 0.25, (size + 0.25) - 0.25, size).copysign(values)
        return encode_float(values, fmt.element, ties_away=True)
