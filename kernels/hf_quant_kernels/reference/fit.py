"""The inner loop of a range search: fit each group's grid to its values by least squares."""

import torch
from torch import Tensor

from ..formats import Format
from ..formats.weight import round_values


def fit_grids(
    groups: Tensor,
    importance: Tensor,
    fmt: Format,
    starts: tuple[tuple[float, float], ...],
    rounds: int,
    whole_zeros: bool,
) -> tuple[Tensor, Tensor]:
    """The float32 scale and offset [rows, G] for float32 `groups` [rows, G, size], with the least
    squared error, weighted by each column's positive `importance` [G, size].

    The grid is `scale * value + offset`. Symmetric formats have an offset of 0, and with
    `whole_zeros` it is a whole number of steps. Each start multiplies the two ends of a group's
    range, which includes 0; a symmetric format reads only the second number. From each start,
    `rounds` times: round to the grid, then refit the grid.
    """
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    absmax = torch.maximum(-low, high)
    unit = torch.where(absmax > 0, absmax, 1)  # normalised, so that squares cannot overflow
    x, low, high = groups / unit, low / unit, high / unit
    shares = importance / importance.sum(-1, keepdim=True)
    top = fmt.value_range[1]
    fits_offset = not (fmt.symmetric or whole_zeros)
    best_error = torch.full_like(unit, torch.inf)
    best_scale = best_offset = nothing = torch.zeros_like(unit)
    for low_factor, high_factor in starts:
        scale, offset, zero = torch.full_like(unit, high_factor / top), nothing, nothing
        if not fmt.symmetric:
            scale = (high * high_factor - low * low_factor) / top
            if whole_zeros:
                zero = torch.where(scale > 0, -low * low_factor / scale, 0).round_()
            else:
                offset = low * low_factor
        for _ in range(rounds):
            exact = torch.where(scale > 0, (x - offset) / scale, 0)
            values = round_values(exact.add_(zero), fmt).sub_(zero)
            scale, offset = _refit(x, values, shares, scale, fits_offset)
        error = _mean((values * scale + offset - x).square_(), shares)
        better = error < best_error
        best_error = torch.where(better, error, best_error)
        best_scale = torch.where(better, scale, best_scale)
        best_offset = torch.where(better, offset - zero * scale, best_offset)
    return (best_scale * absmax).squeeze(-1), (best_offset * absmax).squeeze(-1)


def _mean(x: Tensor, shares: Tensor) -> Tensor:
    return (x * shares).sum(-1, keepdim=True)


def _refit(
    x: Tensor, values: Tensor, shares: Tensor, scale: Tensor, fits_offset: bool
) -> tuple[Tensor, Tensor]:
    centred = values - _mean(values, shares) if fits_offset else values
    spread = _mean(centred.square(), shares)
    # If a group's codes are all equal, they do not determine a scale, so keep the old one.
    varies = spread > 1e-5 * _mean(values.square(), shares)
    scale = torch.where(varies, _mean(centred * x, shares) / spread, scale)
    return scale, _mean(x - scale * values, shares) if fits_offset else torch.zeros_like(scale)
