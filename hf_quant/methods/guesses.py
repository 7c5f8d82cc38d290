"""Guesses, from a weight alone, at which of its columns meet the largest inputs."""

import torch
from torch import Tensor

from .grid import float_tiles

MOST_IMPORTANCE = 64
SMALLEST_COLUMN_SCALE = 2.0**-6  # or a column of zeros would be divided by zero
MOST_STEADINESS = 10_000  # GPT-2's steadiest columns meet inputs hundreds of times the usual size
SMALLEST_VOCABULARY_SCALE = 0.5


def column_hints(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's spread, and a guess at what a squared error in it costs, relative to that.

    Training leaves small weights on large inputs. The few inputs that matter far more than the rest
    show as columns of unusual size, or as columns with heavy tails, in which most weights are small
    and a few are large.
    """
    second, fourth = matrix.new_zeros(2, matrix.shape[1], dtype=torch.float32)
    for _, tile in float_tiles(matrix):
        squares = tile.div_(_or_one(tile.abs().amax(-1, keepdim=True))).square_()
        second += squares.div_(_or_one(squares.mean(-1, keepdim=True))).sum(0)
        fourth += squares.square_().sum(0)
    spread = (second / _or_one(second.mean())).sqrt_().clamp_(min=SMALLEST_COLUMN_SCALE)
    kurtosis = fourth / _or_one(second.square())
    tails, size = kurtosis / _or_one(kurtosis.median()), spread / spread.median()
    importance = tails.clamp_(min=1) ** 2.5 * torch.maximum(size**3, size**-0.5)
    return spread, importance.clamp_(max=MOST_IMPORTANCE)


def vocabulary_hints(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Like `column_hints`, for a head or an embedding, which has one row for each token.

    A steady column is often large, but must not get coarser steps for that, so the scale follows
    how much a column varies and not its size.
    """
    variance, steadiness = column_steadiness(matrix)
    scale = variance.pow(0.25).clamp_(SMALLEST_VOCABULARY_SCALE, 1 / SMALLEST_COLUMN_SCALE)
    return scale, steadiness * column_hints(matrix)[1] * scale**2


def column_steadiness(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's variance over the tokens, and how steady it is. Both are 1 for a usual one.

    A column that is nearly the same for all tokens moves all logits alike, which the softmax
    ignores. So nothing in training keeps its input small, and rounding errors, which do differ
    between tokens, cost most there.
    """
    first, second = matrix.new_zeros(2, matrix.shape[1], dtype=torch.float32)
    unit = _or_one(torch.stack(matrix.aminmax()).abs().max().float())  # or squares could overflow
    for _, tile in float_tiles(matrix):
        first += tile.div_(unit).sum(0)
        second += tile.square_().sum(0)
    mean_square = second / len(matrix)
    variance = (mean_square - (first / len(matrix)).square()).clamp_(min=0)
    variance = (variance / _or_one(variance.median())).clamp_(min=1 / MOST_STEADINESS)
    offset = (mean_square / _or_one(mean_square.median()) / variance).clamp_(min=1)
    return variance, (offset / variance.clamp(max=1)).clamp_(max=MOST_STEADINESS)


def _or_one(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, 1)
