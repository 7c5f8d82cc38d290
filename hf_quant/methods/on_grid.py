"""Finding the grid on which a weight already lies, as after quantization-aware training."""

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format
from hf_quant_kernels.formats.weight import round_values

from .grid import Method
from .nearest import min_max_grid

MOST_SPANS = 32
WEIGHTS_AT_ONCE = 1 << 20  # a small sample tries all its spans together


class OnGrid(Method):
    """Plain rounding that does not assume that a group's extremes took the outermost codes.

    They need not have: the first grid may have been symmetric, or shared by a larger group. So each
    whole number of steps is tried as the distance between them. `Nearest`'s grid is one of these.
    """

    def fit_groups(self, groups: Tensor, importance: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        full_scale, full_zero = min_max_grid(groups, fmt)
        shares = groups.new_tensor(spans_for(fmt))[:, None, None] / fmt.value_range[1]
        scales, zeros = full_scale / shares, full_zero * shares
        if self.portable:
            zeros.round_()
        # The errors are in the steps of the full span, so that they cannot overflow.
        steps = groups / torch.where(full_scale > 0, full_scale, 1).unsqueeze(-1)
        errors = torch.empty_like(scales)
        at_once = max(1, WEIGHTS_AT_ONCE // groups.numel())
        pieces = (each.split(at_once) for each in (shares, zeros, errors))
        for share, zero, error in zip(*pieces, strict=True):
            exact = torch.addcmul(zero.unsqueeze(-1), steps, share.unsqueeze(-1))
            error.copy_(round_values(exact.clone(), fmt).sub_(exact).norm(dim=-1) / share)
        best = errors.argmin(0, keepdim=True)
        return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def spans_for(fmt: Format) -> list[float]:
    """The steps that a group's range may span. A grid of half as many lies within one of these."""
    lowest, highest = fmt.value_range
    if fmt.element.is_float:
        return [highest]
    spans = [highest - fewer for fewer in range(min(MOST_SPANS, int(highest + 1) // 2))]
    return [*spans, -lowest] if fmt.symmetric else spans
