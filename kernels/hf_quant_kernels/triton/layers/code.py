"""The compile-time descriptions of a layer's norms and heads."""

from dataclasses import dataclass

from torch import Tensor

from ...blocks import Heads, Norm
from ..code import tile_for


def weight_of(norm: Norm | None) -> Tensor | None:
    return None if norm is None else norm.weight


@dataclass(frozen=True)
class NormCode:
    size: int
    epsilon: float
    offset: float

    @classmethod
    def of(cls, norm: Norm | None) -> "NormCode | None":
        if norm is None:
            return None
        return cls(len(norm.weight), float(norm.epsilon), float(norm.offset))


@dataclass(frozen=True)
class HeadsCode:
    query_heads: int
    key_heads: int
    size: int
    tile: int  # holds one head
    width: int  # of a token's joined projections
    rotated: int  # the leading channels that the rotary embedding turns
    query_norm: NormCode | None
    key_norm: NormCode | None
    clip: float | None

    @classmethod
    def of(cls, heads: Heads, angles: int) -> "HeadsCode":
        return cls(
            heads.query_heads,
            heads.key_heads,
            heads.size,
            tile_for(heads.size),
            (heads.query_heads + 2 * heads.key_heads) * heads.size,
            angles if heads.rotates else 0,
            NormCode.of(heads.query_norm),
            NormCode.of(heads.key_norm),
            None if heads.clip is None else float(heads.clip),
        )
