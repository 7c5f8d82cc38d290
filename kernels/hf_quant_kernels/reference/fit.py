"""The inner loop of a range search: fit each group's grid to its values by least squares."""

import torch
from torch import Tensor

from ..formats import Format
from ..formats.elements import decode_float, encode_float


def fit_grids(
    groups: Tensor, fmt: Format, starts: tuple[tuple[float, float], ...], rounds: int
) -> tuple[Tensor, Tensor]:
    """The float32 scale and offset [G] of least squared error for float32 `groups` [G, size].

    The grid is `scale * value + offset`; symmetric formats have an offset of 0. Each start
    multiplies the two ends of a group's range, which includes 0; a symmetric format reads only the
    second number. From each start, `rounds` times: round to the grid, then refit the grid.
    """
    low, high = (
        groups.amin(-1, keepdim=True).clamp(max=0),
        groups.amax(-1, keepdim=True).clamp(min=0),
    )
    absmax = torch.maximum(-low, high)
    unit = torch.where(absmax > 0, absmax, 1)  # work at size 1, where squares cannot overflow
    x, low, high = groups / unit, low / unit, high / unit
    top = fmt.value_range[1]
    best_error = torch.full_like(unit, torch.inf)
    best_scale = best_offset = torch.zeros_like(unit)
    for low_factor, high_factor in starts:
        if fmt.symmetric:
            scale, offset = torch.full_like(unit, high_factor / top), torch.zeros_like(unit)
        else:
            scale, offset = (high * high_factor - low * low_factor) / top, low * low_factor
        for _ in range(rounds):
            values = _round(torch.where(scale > 0, (x - offset) / scale, 0), fmt)
            scale, offset = _refit(x, values, scale, fmt.symmetric)
        error = (values * scale + offset - x).square_().sum(-1, keepdim=True)
        better = error < best_error
        best_error = torch.where(better, error, best_error)
        best_scale = torch.where(better, scale, best_scale)
        best_offset = torch.where(better, offset, best_offset)
    return (best_scale * absmax).squeeze(-1), (best_offset * absmax).squeeze(-1)


def _round(x: Tensor, fmt: Format) -> Tensor:
    if fmt.element.is_float:
        return decode_float(encode_float(x, fmt.element), fmt.element)
    return x.round_().clamp_(*fmt.value_range)


def _refit(x: Tensor, values: Tensor, scale: Tensor, symmetric: bool) -> tuple[Tensor, Tensor]:
    centred = values if symmetric else values - values.mean(-1, keepdim=True)
    spread = centred.square().sum(-1, keepdim=True)
    # Equal codes say nothing about the scale, so it stays.
    scale = torch.where(spread > 0, (centred * x).sum(-1, keepdim=True) / spread, scale)
    if symmetric:
        return scale, torch.zeros_like(scale)
    return scale, (x - scale * values).mean(-1, keepdim=True)
