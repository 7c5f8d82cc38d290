"""The inner loop of calibration: round columns in turn, each making up for those before it."""

import torch
from torch import Tensor

from ..formats import Format
from ..formats.weight import round_values

MOST_COLUMNS = 64


def round_columns(
    wanted: Tensor,
    errors: Tensor | None,
    coupling: Tensor,
    grid: tuple[Tensor, Tensor] | None,
    fmt: Format,
) -> Tensor:
    """The element's values for float32 `wanted` [experts, columns, rows], of up to MOST_COLUMNS.

    Column j first gets the sum over i < j of `coupling[:, j, i] * errors[:, i]` added, in place. It
    is then rounded, and what its values stand for is subtracted from `errors[:, j]`. Without
    `errors`, `wanted` serves for both. `grid` has a scale and a zero for each entry; without it,
    the values stand for themselves. The tensors may have any strides.
    """
    values, errors = torch.empty_like(wanted), wanted if errors is None else errors
    if grid is not None:
        inverses = torch.where(grid[0] > 0, 1 / grid[0], 0)
        grids = list(zip(*(each.split(1, 1) for each in (*grid, inverses)), strict=True))
    columns = (each.split(1, 1) for each in (wanted, errors, values, coupling.contiguous()))
    for j, (exact, error, value, row) in enumerate(zip(*columns, strict=True)):
        if j:
            exact.baddbmm_(row[:, :, :j], errors[:, :j])
        if grid is not None:
            scale, zero, inverse = grids[j]
            value.copy_(round_values(torch.addcmul(zero, exact, inverse), fmt))
            error.addcmul_(zero - value, scale)
            continue
        if fmt.element.is_float:
            value.copy_(round_values(exact.clone(), fmt))
        else:
            torch.round(exact, out=value).clamp_(*fmt.value_range)
        error.sub_(value)
    return values
