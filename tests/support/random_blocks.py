"""Seeded arguments for the fused operations, and the kernels that tests give them to."""

import os
import random
from types import SimpleNamespace

import torch

from hf_quant_kernels.blocks import (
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
)
from hf_quant_kernels.formats import FAMILIES, Format, Layout, nvfp4
from hf_quant_kernels.formats.compact import join_scales, split_scales
from hf_quant_kernels.formats.weight import as_bytes
from hf_quant_kernels.gates import GATES
from hf_quant_kernels.native import bindings
from hf_quant_kernels.native.kernels import NativeKernels
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.samples import random_weight
from support.backends import DTYPES, compact, relative_error

# Every build that this machine runs, or only the one that HF_QUANT_ISA names.
_NAMED = [bindings.load().isa] if os.environ.get(bindings.ISA_VARIABLE) else None
BUILDS = {
    isa: NativeKernels(bindings.open_library(path))
    for isa, path in bindings.runnable_builds().items()
    if _NAMED is None or isa in _NAMED
}
REFERENCE = SimpleNamespace(**{name: row.reference for name, row in OPERATIONS.items()})
KERNELS = {**BUILDS, "reference": REFERENCE}

# None stands for a weight that is not packed.
FLOAT_ACTIVATIONS = [
    None,
    *(Format.of(name, column_scale=not FAMILIES[name].is_fixed) for name in FAMILIES),
    Format.of("int4", 16, True, "bfloat16"),
    Format.of("int3", 96, scale_dtype="float32"),
    Format.of("int8", 32, False),
    compact(),
    compact("int3", 16, column_scale=False),
]
INT8_ACTIVATIONS = [Format.of(name, activations="int8") for name in ("int2", "int4", "int8")]
INT8_ACTIVATIONS += [compact(activations="int8")]
FORMATS = FLOAT_ACTIVATIONS + INT8_ACTIVATIONS
INT4 = Format.of("int4", column_scale=True)


def assert_all_close(op, arguments, exact, bound):
    """Run the operation on each build and on the reference."""
    for name, kernels in KERNELS.items():
        out = getattr(kernels, op)(*arguments)
        assert out.dtype == arguments[0].dtype, name
        assert relative_error(out, exact) <= bound, name


class Maker(random.Random):
    """Makes the parts of a block, with random options. Each weight takes one of `formats`."""

    def __new__(cls, *arguments, **options):
        return super().__new__(cls)  # before Python 3.11, Random's takes only a seed

    def __init__(self, seed, dtype, formats=(INT4,)):
        super().__init__(seed)
        self.dtype, self.formats = dtype, formats
        self.generator = torch.Generator().manual_seed(seed)

    def either(self, *choices):
        return self.choice(choices)

    def normal(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator).to(dtype or self.dtype)

    def vector(self, *shape):
        """A bias or the like, which may have another dtype than the model."""
        return self.normal(*shape, dtype=self.choice(DTYPES))

    def strided(self, *shape):
        """A view whose rows are contiguous, among NaNs that spoil any result that reads them."""
        order = self.sample(range(len(shape) - 1), len(shape) - 1)
        order.append(len(shape) - 1)
        around = torch.full([shape[axis] + 2 for axis in order], torch.nan, dtype=self.dtype)
        view = around[(slice(1, -1),) * len(shape)].permute(*map(order.index, range(len(shape))))
        return view.copy_(self.normal(*shape))

    def projection(self, rows, columns, experts=None):
        """Its results have about the size of its inputs."""
        fmt, stack = self.choice(self.formats), () if experts is None else (experts,)
        if fmt is None:
            weight = self.normal(*stack, rows, columns) / columns**0.5
        else:
            weight = random_weight(Layout(fmt, rows, columns, experts), self.generator)
            first = weight if experts is None else weight.expert(0)
            shift = round(float(first.decode().square().mean().mul(columns).log2().clamp(-8)) / 2)
            if fmt.is_mx:
                weight.scales.sub_(shift)
            elif fmt.is_nvfp4:
                scale_bytes, row_scale = nvfp4.split_scales(weight.scales)
                weight = weight._replace(
                    scales=nvfp4.join_scales(scale_bytes, row_scale / 2**shift)
                )
            elif fmt.is_compact:
                multiples, row_scale = split_scales(weight.scales)
                weight = weight._replace(scales=join_scales(multiples, row_scale / 2**shift))
            else:
                scales = weight.scales.view(getattr(torch, fmt.scale_dtype))
                weight = weight._replace(scales=as_bytes(scales / 2**shift))
        return Projection(weight, self.either(None, self.vector(*stack, rows) / 4))

    def norm(self, size):
        return Norm(self.vector(size) / 8 + 0.5, self.either(1e-6, 0.1), self.either(0.0, 1.0))

    def mlp(self, width, experts=None, gate=None):
        inner = self.randint(5, 70)
        rows = self.either([inner, inner], [2 * inner])
        up = tuple(self.projection(each, width, experts) for each in rows)
        gate = gate or self.either(*GATES, ClampedGate(1.702, 0.75))
        return Mlp(up, self.projection(width, inner, experts), gate)

    def router(self, width):
        groups, size = self.randint(1, 4), self.randint(2, 5)
        top_groups = self.randint(1, groups)
        return Router(
            Projection(self.normal(groups * size, width) / width**0.5),
            self.randint(1, min(top_groups * size, 4)),
            normalizes=self.either(True, False),
            uses_sigmoid=self.either(True, False),
            scale=self.either(1.0, 2.5),
            choice_bias=self.either(None, self.vector(groups * size) / 8),
            groups=groups,
            top_groups=top_groups,
        )

    def moe(self, width, router=None):
        router = router or self.router(width)
        shared = self.either(None, self.mlp(width))
        gate = shared and self.either(None, Projection(self.normal(1, width) / width**0.5))
        return Moe(router, self.mlp(width, router.projection.shape[0]), shared, gate)

    def heads(self, size):
        keys = self.randint(1, 3)
        queries = keys * self.randint(1, 4)
        norms = [self.either(None, self.norm(size), self.norm(n * size)) for n in (queries, keys)]
        return Heads(queries, keys, size, *norms, self.either(None, 1.5), self.random() < 0.8)

    def scoring(self, heads, size):
        sinks = self.either(None, self.vector(heads) + 2)
        return Scoring(self.uniform(0.5, 2) / size**0.5, self.either(None, None, 2.0, 50.0), sinks)

    def angles(self, batch, tokens, head_size):
        """The two halves of a head get different angles, so that mixing them up shows."""
        size = 2 * self.either(head_size // 2, self.randint(0, head_size // 2))
        shape = self.either(batch, 1), tokens, size
        angles = self.normal(*shape)
        return self.strided(*shape).copy_(angles.cos()), self.strided(*shape).copy_(angles.sin())

    def mask(self, batch, heads, tokens, length):
        """Each row shows one range of the keys, which may be empty and may have holes."""
        shape = *(self.either(size, size, 1) for size in (batch, heads, tokens)), length
        ends = self.normal(2, *shape[:3], 1, dtype=torch.float32) * length / 2
        keys = torch.arange(length)
        visible = (keys >= ends[0]) & (keys < length + ends[1])
        if self.either(True, False):
            visible &= self.normal(*shape) > -0.5
        dtype = self.either(torch.bool, torch.bool, *DTYPES)
        if dtype is not torch.bool:
            hidden = self.either(-torch.inf, torch.finfo(dtype).min)
            added = self.normal(*shape, dtype=dtype) * self.either(0, 1)
            visible = added.masked_fill(~visible, hidden)
        return self.either(visible, visible.expand(batch, heads, tokens, length))

    def layer(self, width, is_moe=False):
        heads = self.heads(self.either(2, 7, 16, 24, 40))
        queries, keys = heads.query_heads * heads.size, heads.key_heads * heads.size
        rows = self.either([queries, keys, keys], [queries + 2 * keys])
        norms = [self.either(None, self.norm(width), self.norm(width)) for _ in range(4)]
        # Every expert is picked, so that rounding cannot send a token elsewhere.
        router = Router(Projection(self.normal(3, width) / width**0.5), 3, True)
        return DecoderLayer(
            norms[0],
            tuple(self.projection(each, width) for each in rows),
            heads,
            self.scoring(heads.query_heads, heads.size),
            self.projection(width, queries),
            *norms[1:3],
            self.moe(width, router) if is_moe else self.mlp(width),
            norms[3],
            self.either(1.0, 0.25),
        )

    def span(self, layer, batch, tokens, cached):
        """Everything in its buffer but the `cached` earlier positions is NaN."""
        kind, first = layer.buffer_kind(batch, self.dtype, torch.device("cpu")), self.randint(0, 3)
        end = first + cached + tokens
        span = CacheSpan(KeyValueBuffer.empty(kind, end + self.randint(0, 3)), first, end)
        for tensor in span.buffer[:2]:
            earlier = tensor.fill_(torch.nan)[:, :, first : first + cached]
            earlier.copy_(self.normal(*earlier.shape))
        return span

    def layers_call(self, batch, tokens, width=50):
        """The arguments of `decoder_layers`, for a dense layer and one with experts."""
        layers, positions, spans = [self.layer(width), self.layer(width, is_moe=True)], [], []
        for layer in layers:
            cached = self.either(0, 5, 130)
            mask = self.either(None, self.mask(batch, 1, tokens, cached + tokens))
            angles = self.angles(batch, tokens, min(each.heads.size for each in layers))
            positions.append(Positions(*angles, mask, self.random() < 0.7))
            spans.append(self.span(layer, batch, tokens, cached))
        return self.normal(batch, tokens, width), layers, positions, spans
