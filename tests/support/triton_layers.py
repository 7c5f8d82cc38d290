"""Random decoder layers that the Triton backend can run, and calls on each kind of cache."""

import torch

from hf_quant_kernels.blocks import CacheSpan, KeyValueBuffer, Mlp, Positions, StaticSpan
from hf_quant_kernels.choose import find
from hf_quant_kernels.formats.cache_codes import CODE_BLOCK, BlockLayout, CodedSpan
from hf_quant_kernels.gates import GATES
from hf_quant_kernels.reference.blocks import decoder_layers
from hf_quant_kernels.selfcheck import map_tensors
from support.backends import relative_error
from support.random_blocks import Maker

CACHES = ("growing", "static", "quantized")
# A layer rounds to the model's dtype about six times, and a softmax may magnify that.
BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 2**-5, torch.float16: 2**-5}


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
            size, shape = layer.heads.size, (batch, layer.heads.key_heads, 1)
            layout = BlockLayout(self.either(4, 8), size, size, self.dtype)
            blocks = torch.empty((*shape, layout.words), dtype=torch.int32)
            layout.encode(*self.normal(2, *shape[:2], CODE_BLOCK, size), blocks)
            span = span._replace(coded=CodedSpan(blocks, layout, self.randint(0, 9), CODE_BLOCK))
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


def copy_to(device, spans):
    copies = map_tensors(lambda tensor: tensor.to(device, copy=True), spans)
    return [span if isinstance(span, StaticSpan) else _with_kind(span, device) for span in copies]


def _with_kind(span: CacheSpan, device):
    keys, values, kind, capacity = span.buffer
    return span._replace(
        buffer=KeyValueBuffer(keys, values, kind._replace(device=device), capacity)
    )


def layers_error(arguments, device):
    """The largest relative error of the result and the caches, whose old entries must stay."""
    x, layers, positions, spans = arguments
    expected_spans, actual_spans = copy_to("cpu", spans), copy_to(device, spans)
    expected = decoder_layers(x, layers, positions, expected_spans)
    op = "static_layers" if isinstance(spans[0], StaticSpan) else "decoder_layers"
    kernel = find(op, device, x.dtype, x.shape[:2].numel(), None, "triton").kernel
    actual = kernel(*map_tensors(lambda tensor: tensor.to(device), arguments[:3]), actual_spans)
    assert actual.dtype == expected.dtype
    errors = [relative_error(actual, expected)]
    for three in zip(spans, actual_spans, expected_spans, strict=True):
        tensors = [span[:2] if isinstance(span, StaticSpan) else span.buffer[:2] for span in three]
        for before, got, correct in zip(*tensors, strict=True):
            before, got, correct = (each.cpu().nan_to_num(1e4) for each in (before, got, correct))
            is_new = (correct != before).any(-1)
            assert torch.equal(got[~is_new], before[~is_new])
            errors.append(relative_error(got[is_new], correct[is_new]))
    return float(torch.tensor(errors).max())  # unlike `max`, this keeps a NaN
