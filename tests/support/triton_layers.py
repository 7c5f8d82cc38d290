"""Random decoder layers that the Triton backend can run, and calls on each kind of cache."""

import torch

from gpu.layer_runs import with_codes
from hf_quant_kernels.blocks import Mlp, Positions, StaticSpan
from hf_quant_kernels.gates import GATES
from support.random_blocks import Maker

CACHES = ("growing", "static", "quantized")


class LayerMaker(Maker):
    """Sizes are multiples of `unit`. With 16, several rows take the kernel for matrix units."""

    unit = 1

    def mlp(self, width, experts=None, gate=None):
        if experts is None:
            inner = self.unit * self.randint(1, 70 // self.unit)
            rows = self.either([inner, inner], [2 * inner])
            up, down = tuple(self.projection(n, width) for n in rows), self.projection(width, inner)
        else:
            formats, self.formats = self.formats, [each for each in self.formats if each]
            up = (self.projection(48, width, experts)._replace(bias=None),)
            down = self.projection(width, 24, experts)._replace(bias=None)
            self.formats = formats
        return Mlp(up, down, self.either(*GATES))

    def heads(self, size):
        return super().heads(-(-size // self.unit) * self.unit)

    def cache(self, kind, layer, batch, tokens, cached):
        """A span, and the number of keys that its mask covers."""
        span = self.span(layer, batch, tokens, cached)
        if kind == "static":
            keys, values = (self.normal(*each.shape) for each in span.buffer[:2])
            return StaticSpan(keys, values, torch.tensor(self.randint(0, cached))), keys.shape[2]
        if kind == "quantized":
            span = with_codes(span, self.either(4, 8), self.normal)
        return span, span.length

    def call(self, batch, tokens, kind, experts=(False, True), width=48):
        """The arguments of the fused operation. `experts` says which of its layers have any."""
        layers, positions, spans = [self.layer(width, each) for each in experts], [], []
        for layer in layers:
            span, length = self.cache(kind, layer, batch, tokens, self.either(0, 5, 200))
            mask = self.either(None, self.mask(batch, 1, tokens, length))
            angles = self.angles(batch, tokens, min(each.heads.size for each in layers))
            positions.append(Positions(*angles, mask, kind != "static" and self.random() < 0.7))
            spans.append(span)
        return self.normal(batch, tokens, width), layers, positions, spans
