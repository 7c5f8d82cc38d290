"""Statistics of a weight's inputs, for GPTQ.

Both classes have `add(x [R, K], expert_ids [R, k] or None, weights)`. `weights` says how much each
row counts, or for experts each pair of a row and an expert.
"""

import torch
from torch import Tensor

from ..methods.calibrated import Moments

# An expert's lightest tokens, which together have this share of its routing weight, are left out.
NEGLIGIBLE_SHARE = 0.04


class LinearStatistics:
    def __init__(self, columns: int, device: torch.device) -> None:
        self._gram = _zeros(columns, columns, device=device)
        self._fingerprints: list[Tensor] = []

    def add(self, x: Tensor, _: Tensor | None, weights: Tensor) -> None:
        x = x.to(self._gram) if weights.all() else x[weights > 0].to(self._gram)
        _add_gram(self._gram, x)
        self._fingerprints.append(_fingerprints(x))

    def moments(self, _: slice) -> Moments:
        tokens = self._gram.new_tensor([len(torch.cat(self._fingerprints).unique())])
        return Moments(_mirrored(self._gram)[None], tokens)


class ExpertStatistics:
    """Keeps the input rows, as a Gram matrix for each of hundreds of experts would be larger."""

    def __init__(self, experts: int, device: torch.device) -> None:
        self._experts, self._device = experts, device
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self._pooled: Tensor | None = None

    def add(self, x: Tensor, ids: Tensor | None, weights: Tensor) -> None:
        assert ids is not None
        x, ids, weights = (each.to(self._device, copy=True) for each in (x, ids, weights))
        self._parts.append((x, ids, weights))

    def moments(self, experts: slice) -> Moments:
        chosen, columns = range(self._experts)[experts], self._parts[0][0].shape[1]
        gram = _zeros(len(chosen), columns, columns, device=self._device)
        tokens = gram.new_zeros(len(chosen))
        for index, expert in enumerate(chosen):
            x, weights = self._rows_of(expert)
            if len(x):
                # The effective sample size: how many tokens of equal weight would tell as much.
                worth = weights.sum() ** 2 / weights.square().sum()
                tokens[index] = worth.clamp(max=len(_fingerprints(x).unique()))
                shares = weights * (tokens[index] / weights.sum())
                _add_gram(gram[index], x.mul_(shares.sqrt_().unsqueeze(-1)))
        return Moments(_mirrored(gram), tokens, self._all_tokens())

    def _rows_of(self, expert: int) -> tuple[Tensor, Tensor]:
        ranked = (
            torch.cat([weights[ids == expert] for _, ids, weights in self._parts]).sort().values
        )
        counted = ranked[ranked.cumsum(0) > NEGLIGIBLE_SHARE * ranked.sum()]
        least = counted[0] if len(counted) else torch.inf
        found = []
        for x, ids, weights in self._parts:
            rows, choices = ((ids == expert) & (weights >= least)).nonzero(as_tuple=True)
            found.append((x.index_select(0, rows), weights[rows, choices]))
        x, weights = (torch.cat(each).float() for each in zip(*found, strict=True))
        return x, weights

    def _all_tokens(self) -> Tensor | None:
        """The mean of x x' over all experts' tokens, if several experts read each row.

        Otherwise the input is each expert's own hidden state, and the experts' cannot be pooled.
        """
        x, ids, _ = self._parts[0]
        if self._pooled is None and ids.shape[1] > 1:
            gram, count = _zeros(x.shape[1], x.shape[1], device=x.device), 0
            for x, _, weights in self._parts:
                _add_gram(gram, x[weights.any(-1)].float())
                count += int(weights.any(-1).sum())
            self._pooled = _mirrored(gram) / max(count, 1)
        return self._pooled


def _zeros(*shape: int, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=device)


def _fingerprints(x: Tensor) -> Tensor:
    """A number for each row, to count the distinct ones: a repeated row tells nothing new."""
    # Sums of the float32 values' bits are exact without float64, which MPS lacks.
    bits = x[:, :: max(1, x.shape[1] // 64)].view(torch.int32).long()
    places = torch.arange(1, bits.shape[1] + 1, device=x.device)
    return (bits * places**3).sum(-1)


def _add_gram(gram: Tensor, x: Tensor) -> None:
    """Add the upper triangle of x' x, in bands. `_mirrored` fills in the lower one later."""
    step = max(128, len(gram) // 8)
    for first in range(0, len(gram), step):
        band = slice(first, first + step)
        gram[band, first:].addmm_(x[:, band].T, x[:, first:])


def _mirrored(gram: Tensor) -> Tensor:
    return gram.triu().add_(gram.triu(1).mT)
