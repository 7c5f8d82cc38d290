"""The parts of a decoder layer as plain values: what the fused operations take.

These values know nothing of any model's classes. `reference/blocks.py` defines what they compute.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .formats import PackedWeight
from .formats.cache_codes import CodedSpan

# Up to this many rows, a call is bound by reading weights and by Python, not by arithmetic.
FEW_ROWS = 16


class Projection(NamedTuple):
    """`x @ weight.T + bias`, for a matrix [rows, columns] or for each of a stack of experts."""

    weight: PackedWeight | Tensor
    bias: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        weight = self.weight
        return weight.layout.shape if isinstance(weight, PackedWeight) else tuple(weight.shape)


class Norm(NamedTuple):
    """An RMS norm that multiplies by `offset + weight`.

    Each run of `len(weight)` values is normalised alone, so that one kind of value serves a whole
    hidden state and a single head.
    """

    weight: Tensor
    epsilon: float
    offset: float = 0.0


class ClampedGate(NamedTuple):
    """GPT-OSS's gate: `g * sigmoid(slope * g) * (u + 1)`, with g and u in alternate columns.

    g is at most `limit`, and u lies within plus and minus `limit`.
    """

    slope: float
    limit: float


class Mlp(NamedTuple):
    """`down(gate(g) * u)`, where g and u are the halves of the `up` projections' joined results."""

    up: tuple[Projection, ...]  # two projections, or one that holds both halves
    down: Projection
    gate: str | ClampedGate  # a name is a key of `gates.GATES`


class Router(NamedTuple):
    """Scores the experts for each token, and picks the `top_k` best."""

    projection: Projection
    top_k: int
    normalizes: bool  # whether the picked scores are divided by their sum
    uses_sigmoid: bool = False  # the scores are otherwise a softmax
    scale: float = 1.0
    choice_bias: Tensor | None = None  # added to the scores for picking, but not for weighting
    # Experts may be picked only from the `top_groups` groups whose two best scores sum highest.
    groups: int = 1
    top_groups: int = 1


class Moe(NamedTuple):
    """Routed experts, plus a shared MLP that is weighted by `sigmoid(shared_gate(x))` if given."""

    router: Router
    experts: Mlp
    shared: Mlp | None = None
    shared_gate: Projection | None = None


class Heads(NamedTuple):
    """How joined q, k and v projections become heads. The steps run in the order of the fields."""

    query_heads: int
    key_heads: int
    size: int
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    clip: float | None = None
    rotates: bool = True


class Scoring(NamedTuple):
    """How a query's products with the keys become the softmax's input."""

    scale: float
    soft_cap: float | None = None
    sinks: Tensor | None = None  # one more score for each head, which has no value


class DecoderLayer(NamedTuple):
    """Two branches, each of which adds `residual_scale * after(branch(before(x)))` to x."""

    before_attention: Norm | None
    qkv: tuple[Projection, ...]  # three projections, or one that holds them all
    heads: Heads
    scoring: Scoring
    output: Projection
    after_attention: Norm | None
    before_mlp: Norm | None
    mlp: Mlp | Moe
    after_mlp: Norm | None
    residual_scale: float = 1.0

    def buffer_kind(self, batch: int, dtype: torch.dtype, device: torch.device) -> "BufferKind":
        """The kind of buffer that holds this layer's keys and values."""
        heads = self.heads
        return BufferKind(batch, heads.key_heads, heads.size, heads.size, dtype, device)


class Positions(NamedTuple):
    """Where a call's tokens stand, and what they may see.

    cos and sin are [batch or 1, tokens, rotated size]. The mask is [batch or 1, heads or 1, tokens
    or 1, keys]: true where a key is visible, or a float to add to its score. With `is_causal`,
    the tokens are the last of the keys, and each sees no later one.
    """

    cos: Tensor
    sin: Tensor
    mask: Tensor | None
    is_causal: bool


class BufferKind(NamedTuple):
    """Everything about a `KeyValueBuffer`'s tensors but their length."""

    batch: int
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device


class KeyValueBuffer(NamedTuple):
    """Room for one layer's keys and values: two tensors of [batch, heads, capacity, size].

    Make one only with `empty`. Kernels trust `kind` and `capacity`, in place of checking two
    tensors for every layer and token.
    """

    keys: Tensor
    values: Tensor
    kind: BufferKind
    capacity: int

    @classmethod
    def empty(cls, kind: BufferKind, capacity: int) -> "KeyValueBuffer":
        # A tensor made in inference mode could not be written to once that mode has ended.
        with torch.inference_mode(False):
            keys, values = (
                torch.empty(
                    (kind.batch, kind.heads, capacity, size), dtype=kind.dtype, device=kind.device
                )
                for size in (kind.key_size, kind.value_size)
            )
        return cls(keys, values, kind, capacity)


class CacheSpan(NamedTuple):
    """Positions `first` to `end - 1` of a buffer. A call's own tokens are the last of them.

    In a quantized cache, the positions of `coded` come before these.
    """

    buffer: KeyValueBuffer
    first: int
    end: int
    coded: CodedSpan | None = None

    @property
    def length(self) -> int:
        """The number of positions, with those that are held as codes."""
        return self.end - self.first + (0 if self.coded is None else self.coded.length)

    @property
    def keys(self) -> Tensor:
        return self.buffer.keys[:, :, self.first : self.end]

    @property
    def values(self) -> Tensor:
        return self.buffer.values[:, :, self.first : self.end]


class StaticSpan(NamedTuple):
    """A cache of fixed size: two contiguous tensors of [batch, heads, capacity, size].

    A call's tokens are written from `position` on, which is an int64 scalar on the same device. The
    mask covers the whole capacity, and it alone says which keys a token sees.
    """

    keys: Tensor
    values: Tensor
    position: Tensor
