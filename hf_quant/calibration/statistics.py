"""What a weight's inputs were, in the quantized model and in the float one."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..methods.calibrated import Moments

# Rows whose cosine is lower are taken to be of different tokens, as when routing has differed.
LEAST_COSINE = 0.5


class Seen(NamedTuple):
    """One product's input: rows [R, columns], and for experts those that each goes to [R, k]."""

    x: Tensor
    ids: Tensor | None
    weights: Tensor  # how much each row, or each of ids, counts
    top_k: int = 1  # the experts to a token, where that is known


class LinearStatistics:
    def __init__(self, columns: int, device: torch.device) -> None:
        self._gram, self._drift = torch.zeros(2, columns, columns, device=device)
        self._marks: list[Tensor] = []

    def add(self, seen: Seen, original: Tensor | None) -> None:
        device = self._gram.device
        x, weights = seen.x.to(device, torch.float32), seen.weights.to(device)
        weighted = x * weights.unsqueeze(-1)
        _add_symmetric(self._gram, weighted, x)
        if original is not None:
            self._drift.addmm_(weighted.T, _difference(original.to(x), x))
        self._marks.append(_marks(x)[weights > 0])

    def moments(self, _: slice) -> Moments:
        count = self._gram.new_tensor([len(torch.cat(self._marks).unique())])
        return Moments(_mirrored(self._gram)[None], self._drift[None], count)


class ExpertStatistics:
    """It keeps the rows: two square matrices for each of hundreds of experts would be larger."""

    def __init__(self, layout_shape: tuple[int, ...], device: torch.device) -> None:
        self._experts, _, self._columns = layout_shape
        self._device = device
        self._parts: list[tuple[Seen, Tensor]] = []
        self._pooled: Tensor | None = None

    def add(self, seen: Seen, original: Tensor | None) -> None:
        x = seen.x.to(self._device, copy=True)
        difference = torch.zeros_like(x)
        if original is not None:
            difference.copy_(_difference(original.to(x.device, torch.float32), x.float()))
        assert seen.ids is not None
        self._parts.append((Seen(x, seen.ids.to(x.device), seen.weights.to(x.device)), difference))

    def moments(self, experts: slice) -> Moments:
        chosen = range(self._experts)[experts]
        gram, drift = torch.zeros(2, len(chosen), *(self._columns,) * 2, device=self._device)
        count = gram.new_zeros(len(chosen))
        for index, expert in enumerate(chosen):
            x, difference, weights = (torch.cat(each).float() for each in self._rows_of(expert))
            if weights.sum() > 0:
                # Unequal weights tell as much as this many tokens of equal weight.
                distinct = len(_marks(x)[weights > 0].unique())
                count[index] = (weights.sum() ** 2 / weights.square().sum()).clamp(max=distinct)
                weighted = x * (weights * (count[index] / weights.sum())).unsqueeze(-1)
                _add_symmetric(gram[index], weighted, x)
                drift[index] = weighted.T @ difference
        return Moments(_mirrored(gram), drift, count, self._all_tokens())

    def _rows_of(self, expert: int) -> list[list[Tensor]]:
        found = []
        for (x, ids, weights, _), difference in self._parts:
            assert ids is not None
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            found.append((x[rows], difference[rows], weights[rows, slots]))
        return [list(each) for each in zip(*found, strict=True)]

    def _all_tokens(self) -> Tensor | None:
        """Only where several experts read each row. Otherwise a column is an expert's own."""
        if self._pooled is None and self._parts[0][0].weights.shape[1] > 1:
            total, count = LinearStatistics(self._columns, self._device), 0
            for (x, _, weights, _), _ in self._parts:
                total.add(Seen(x, None, weights.any(-1).float()), None)
                count += int(weights.any(-1).sum())
            self._pooled = total.moments(slice(None)).gram / max(count, 1)
        return self._pooled


def _marks(x: Tensor) -> Tensor:
    """A number for each row, to count the distinct ones: a repeated row tells nothing new."""
    some = x[:, :: max(1, x.shape[1] // 64)].double()
    return (some * torch.linspace(1, 2, some.shape[1], device=x.device)).sum(-1)


def _difference(original: Tensor, x: Tensor) -> Tensor:
    is_pair = torch.cosine_similarity(original, x, dim=-1) > LEAST_COSINE
    return (original - x).masked_fill_(~is_pair.unsqueeze(-1), 0)


def _add_symmetric(gram: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left' right, which is symmetric, to the upper triangle and little else."""
    step = max(256, len(gram) // 8)
    for first in range(0, len(gram), step):
        band = slice(first, first + step)
        gram[band, first:].addmm_(left[:, band].T, right[:, first:])


def _mirrored(gram: Tensor) -> Tensor:
    return gram.triu().add_(gram.triu(1).mT)
