"""Running fused layers on Triton, and the reference beside them."""

import torch

from hf_quant_kernels.blocks import CacheSpan, KeyValueBuffer, StaticSpan
from hf_quant_kernels.choose import find
from hf_quant_kernels.formats.cache_codes import CODE_BLOCK, BlockLayout, CodedSpan
from hf_quant_kernels.reference.blocks import decoder_layers
from hf_quant_kernels.selfcheck import map_tensors

# A layer rounds to the model's dtype about six times, and a softmax may magnify that.
BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 2**-5, torch.float16: 2**-5}


def with_codes(span, bits, normal):
    """The span, after most of a block of random codes."""
    batch, heads, size, _, dtype, _ = span.buffer.kind
    layout = BlockLayout(bits, size, size, dtype)
    blocks = torch.empty((batch, heads, 1, layout.words), dtype=torch.int32)
    layout.encode(*normal(2, batch, heads, CODE_BLOCK, size), blocks)
    return span._replace(coded=CodedSpan(blocks, layout, 5, CODE_BLOCK))


def _error(actual, expected):
    return float((actual.cpu().double() - expected.double()).norm() / expected.double().norm())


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
    errors = [_error(actual, expected)]
    for three in zip(spans, actual_spans, expected_spans, strict=True):
        tensors = [span[:2] if isinstance(span, StaticSpan) else span.buffer[:2] for span in three]
        for before, got, correct in zip(*tensors, strict=True):
            before, got, correct = (each.cpu().nan_to_num(1e4) for each in (before, got, correct))
            is_new = (correct != before).any(-1)
            assert torch.equal(got[~is_new], before[~is_new])
            errors.append(_error(got[is_new], correct[is_new]))
    return float(torch.tensor(errors).max())  # unlike `max`, this keeps a NaN
