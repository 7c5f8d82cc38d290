"""Launches the range search's kernel. `reference/fit.py` gives the signature."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import Format
from ..implementation import Kernel
from .device import fit
from .device.numbers import INTERPRETED
from .launch import Launcher, ceil_div
from .variants import FitSettings

# The interpreter's time goes by the number of programs and steps, whatever their size.
GROUPS, COLUMNS = (1024, 64) if INTERPRETED else (16, 32)


def on_device(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """As float32, without waiting for the device."""
    return torch.tensor(numbers, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


def build_fit(device: torch.device, settings: FitSettings) -> Kernel:
    launch = Launcher(
        fit.fit_grids,
        device,
        IS_FLOAT=settings.is_float,
        SYMMETRIC=settings.symmetric,
        WHOLE_ZEROS=settings.whole_zeros,
        ROWS=GROUPS,
        COLUMNS=COLUMNS,
    )

    def run(
        groups: Tensor,
        importance: Tensor,
        fmt: Format,
        starts: tuple[tuple[float, float], ...],
        rounds: int,
        whole_zeros: bool,
    ) -> tuple[Tensor, Tensor]:
        (rows, per_row, size), element = groups.shape, fmt.element
        numbers = on_device([fmt.value_range, *starts], groups.device)
        scales, offsets = groups.new_empty((rows, per_row)), groups.new_empty((rows, per_row))
        fields = (element.mantissa_bits, element.exponent_bias) if element.is_float else (0, 0)
        launch(
            (ceil_div(rows * per_row, GROUPS), 1),
            *(groups.contiguous(), importance.contiguous()),
            *(numbers, scales, offsets),
            *(rows * per_row, per_row, size, *fields, len(starts), rounds, ceil_div(size, COLUMNS)),
        )
        return scales, offsets

    return run
