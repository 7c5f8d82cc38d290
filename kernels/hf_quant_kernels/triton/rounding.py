"""Launches calibration's inner loop. `reference/rounding.py` gives the signature."""

import torch
from torch import Tensor

from ..formats import Format
from ..implementation import Kernel
from ..reference.rounding import MOST_COLUMNS
from .device import rounding
from .launch import Launcher, ceil_div

ROWS = 128  # one for each thread


def build_rounding(device: torch.device) -> Kernel:
    launch = Launcher(rounding.round_columns, device, ROWS=ROWS, COLUMNS=MOST_COLUMNS)

    def run(
        wanted: Tensor,
        errors: Tensor | None,
        coupling: Tensor,
        grid: tuple[Tensor, Tensor] | None,
        fmt: Format,
    ) -> Tensor:
        (experts, columns, rows), element = wanted.shape, fmt.element
        values, written = wanted.new_empty(wanted.shape), wanted if errors is None else errors
        scales, zeros = (values, values) if grid is None else (each.contiguous() for each in grid)
        # A launcher passes only integers, and every element's range ends at a multiple of a half.
        ends = (int(2 * end) for end in fmt.value_range)
        fields = (element.mantissa_bits, element.exponent_bias) if element.is_float else (0, 0)
        launch(
            (ceil_div(rows, ROWS), experts),
            *(wanted, written, coupling.contiguous(), scales, zeros, values),
            *(*wanted.stride(), *written.stride(), rows, columns),
            *(int(errors is None), int(grid is not None), *ends, *fields),
        )
        return values

    return run
