"""Small arguments for the fused operations, as samples.py has them for the others.

No size fills a whole number of vectors or tiles, so that the code for edges runs too. Each sample
mixes packed and float weights.
"""

import torch
from torch import Tensor

from .blocks import (
    CacheSpan,
    ClampedGate,
    DecoderLayer,
    Heads,
    KeyValueBuffer,
    Mlp,
    Moe,
    Norm,
    Positions,
    Projection,
    Router,
    Scoring,
    StaticSpan,
)
from .formats import Format, Layout
from .formats.cache_codes import CODE_BLOCK, BlockLayout, CodedSpan
from .samples import Arguments, Sampler

WIDTH, INNER, EXPERTS, CACHED = 70, 26, 6, 135
QUERY_HEADS, KEY_HEADS, HEAD_SIZE, ROTATED_SIZE = 4, 2, 38, 22
QUERY_WIDTH, KEY_WIDTH = QUERY_HEADS * HEAD_SIZE, KEY_HEADS * HEAD_SIZE
INT4 = Format.of("int4", 32, column_scale=True)
# No rounding may change the experts that a sample's router picks, or a sound kernel would be
# refused. In every rotation, these logits rank far apart, with the bias and without.
LOGITS = (1.0, -0.5, -1.25, 1.75, -2.0, 0.25)
CHOICE_BIAS = (0.25, 0.125, 0.0, -0.25, -0.25, -0.25)


def packed(
    make: Sampler, rows: int, columns: int, experts: int | None = None, fmt: Format = INT4
) -> Projection:
    layout = Layout(fmt, rows, columns, experts)
    return Projection(make.weight(layout), make.normal(*layout.shape[:-1]))


def unpacked(make: Sampler, *shape: int) -> Projection:
    return Projection(make.normal(*shape) / shape[-1] ** 0.5, make.normal(*shape[:-1]))


def norm(make: Sampler, size: int) -> Norm:
    return Norm(make.normal(size) / 8, epsilon=0.01, offset=0.5)


def mlp(make: Sampler, gate: str | ClampedGate = "silu", fmt: Format = INT4) -> Mlp:
    up = packed(make, INNER, WIDTH, fmt=fmt), unpacked(make, INNER, WIDTH)
    return Mlp(up, packed(make, WIDTH, INNER, fmt=fmt), gate)


def heads(make: Sampler) -> Heads:
    norms = norm(make, HEAD_SIZE), norm(make, KEY_WIDTH)
    return Heads(QUERY_HEADS, KEY_HEADS, HEAD_SIZE, *norms, clip=3.0)


def _wide(make: Sampler, *shape: int) -> Tensor:
    return make.normal(*shape, dtype=torch.float32)


def _angles(make: Sampler) -> tuple[Tensor, Tensor]:
    angles = _wide(make, 1, make.rows, ROTATED_SIZE)
    return angles.cos().to(make.dtype), angles.sin().to(make.dtype)


def _cached(make: Sampler, batch: int) -> Tensor:
    return make.normal(batch, KEY_HEADS, CACHED + make.rows, HEAD_SIZE)


def pre_norm(make: Sampler) -> Arguments:
    return _wide(make, make.rows, WIDTH), norm(make, WIDTH)


def post_norm(make: Sampler) -> Arguments:
    return _wide(make, make.rows, WIDTH), *pre_norm(make), 0.5


def float_linear(make: Sampler) -> Arguments:
    return make.normal(make.rows, WIDTH), *unpacked(make, INNER, WIDTH)


def projections(make: Sampler) -> Arguments:
    return _wide(make, make.rows, WIDTH), mlp(make).up, make.dtype


def rotary_append(make: Sampler) -> Arguments:
    qkv = _wide(make, 2, make.rows, QUERY_WIDTH + 2 * KEY_WIDTH)
    return qkv, heads(make), *_angles(make), _cached(make, 2), _cached(make, 2)


def attention(
    make: Sampler, mask: str | None = None, soft_cap: float | None = None, has_sinks: bool = False
) -> Arguments:
    query = make.normal(2, QUERY_HEADS, make.rows, HEAD_SIZE)
    seen = _seen(make, CACHED + make.rows, mask, soft_cap, has_sinks)
    return query, _cached(make, 2), _cached(make, 2), *seen


def coded_attention(
    make: Sampler,
    bits: int = 4,
    mask: str | None = None,
    soft_cap: float | None = None,
    has_sinks: bool = False,
    key_size: int = 40,
    value_size: int = 72,
) -> Arguments:
    """The cache has five blocks, more than one task or tile takes, and starts inside the first."""
    layout, blocks = BlockLayout(bits, key_size, value_size, make.dtype), 5
    end = blocks * CODE_BLOCK
    keys, values = (
        make.normal(2, KEY_HEADS, end + 3 + make.rows, size) for size in (key_size, value_size)
    )
    stored = keys.new_empty((2, KEY_HEADS, blocks, layout.words), dtype=torch.int32)
    layout.encode(keys[:, :, :end], values[:, :, :end], stored)
    coded = CodedSpan(stored, layout, 5, end)
    query = make.normal(2, QUERY_HEADS, make.rows, key_size)
    seen = _seen(make, keys.shape[2] - coded.first, mask, soft_cap, has_sinks)
    return query, coded, keys[:, :, end:].clone(), values[:, :, end:].clone(), *seen


def _seen(
    make: Sampler, length: int, mask: str | None, soft_cap: float | None, has_sinks: bool
) -> Arguments:
    """An attention's mask, whether it is causal, and its scoring."""
    noise = make.normal(2, 1, make.rows, length)
    masks = {
        None: None,
        "boolean": noise > 0,
        "float": noise.masked_fill(noise < 0, torch.finfo(make.dtype).min),
    }
    scoring = Scoring(0.3, soft_cap, make.normal(QUERY_HEADS) + 4 if has_sinks else None)
    return masks[mask], mask is None, scoring


def gated_mlp(make: Sampler, gate: str = "silu", fmt: Format = INT4) -> Arguments:
    return make.normal(make.rows, WIDTH) / 4, mlp(make, gate, fmt), make.dtype


def moe_block(
    make: Sampler, uses_sigmoid: bool = False, gate: str | ClampedGate = "silu", fmt: Format = INT4
) -> Arguments:
    """Each token's first columns hold a rotation of LOGITS, which the router only copies."""
    x = make.normal(make.rows, WIDTH) / 4
    turns = torch.arange(make.rows, device="cpu").unsqueeze(1) + torch.arange(EXPERTS, device="cpu")
    x[:, :EXPERTS] = x.new_tensor(LOGITS)[turns % EXPERTS]
    reads_logits = Projection(torch.eye(EXPERTS, WIDTH, dtype=make.dtype, device="cpu"))
    router = Router(reads_logits, top_k=2, normalizes=False)
    if uses_sigmoid:
        bias = x.new_tensor(CHOICE_BIAS, dtype=torch.float32)
        router = Router(reads_logits, 2, True, True, 2.5, bias, groups=2, top_groups=1)
    experts = Mlp(
        (packed(make, 2 * INNER, WIDTH, EXPERTS, fmt),),
        packed(make, WIDTH, INNER, EXPERTS, fmt),
        gate,
    )
    return x, Moe(router, experts, mlp(make, fmt=fmt), unpacked(make, 1, WIDTH)), make.dtype


def decoder_layers(make: Sampler, fmt: Format = INT4) -> Arguments:
    """One layer with every optional step. It has no experts: those have a sample of their own."""
    query, key = (packed(make, rows, WIDTH, fmt=fmt) for rows in (QUERY_WIDTH, KEY_WIDTH))
    layer = DecoderLayer(
        norm(make, WIDTH),
        (query, key, unpacked(make, KEY_WIDTH, WIDTH)),
        heads(make),
        Scoring(0.5, soft_cap=4.0, sinks=make.normal(QUERY_HEADS) + 4),
        packed(make, WIDTH, QUERY_WIDTH, fmt=fmt),
        norm(make, WIDTH),
        norm(make, WIDTH),
        mlp(make, fmt=fmt),
        norm(make, WIDTH),
        residual_scale=0.75,
    )
    kind = layer.buffer_kind(1, make.dtype, torch.device("cpu"))
    buffer = KeyValueBuffer.empty(kind, CACHED + make.rows)
    buffer.keys.copy_(_cached(make, 1))
    buffer.values.copy_(_cached(make, 1))
    span = CacheSpan(buffer, 3, buffer.capacity)
    mask = make.normal(1, 1, 1, span.end - span.first) > -1
    positions = Positions(*_angles(make), mask, is_causal=True)
    return make.normal(1, make.rows, WIDTH) / 2, [layer], [positions], [span]


def static_layers(make: Sampler, fmt: Format = INT4) -> Arguments:
    x, layers, (positions,), (span,) = decoder_layers(make, fmt)
    keys, values = span.buffer[:2]
    mask = make.normal(1, 1, make.rows, keys.shape[2]) > -1
    span = StaticSpan(keys, values, torch.tensor(CACHED // 2, device="cpu"))
    return x, layers, [positions._replace(mask=mask, is_causal=False)], [span]
