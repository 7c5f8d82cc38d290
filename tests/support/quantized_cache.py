"""What the tests of the quantized cache share: long prompts, and an oracle for its attention."""

import contextlib
import copy
from unittest import mock

import torch

import hf_quant
from hf_quant.kv_cache import storage
from hf_quant.kv_cache.layers import QuantizedLayer
from hf_quant_kernels import selfcheck
from hf_quant_kernels.formats.cache_codes import BlockLayout
from support.backends import relative_error
from support.fusion import CACHE, assert_same_steps, force_token, generate
from support.tiny import unfused


def tokens(rows, length, seed=0):
    return torch.randint(10, 100, (rows, length), generator=torch.Generator().manual_seed(seed))


def left_padded(length, *paddings):
    return (torch.arange(length) >= torch.tensor(paddings)[:, None]).long()


def with_cache(model, fmt="int4", **options):
    """The keyword that passes a new quantized cache to `model`."""
    return {CACHE: hf_quant.QuantizedCache(model.config, fmt, **options)}


def coded_positions(cache):
    layers = [each for each in cache.layers if isinstance(each, QuantizedLayer) and each.span]
    return [each.span.coded.length for each in layers]


class Oracle:
    """Runs a model with its own attention, on a decoded copy of the codes that another run wrote.

    It borrows those codes, as a last bit's difference in a key could give it another code.
    """

    def __init__(self):
        self._written = []

    @contextlib.contextmanager
    def watching(self):
        checks = []

        def encode(layout, keys, values, out, original=BlockLayout.encode):
            original(layout, keys, values, out)
            if not checks:
                self._written.append((keys.clone(), values.clone(), out.clone()))

        def sample(*arguments, original=selfcheck.sample_arguments, **named):
            checks.append(None)  # a kernel's first-use check encodes too
            try:
                return original(*arguments, **named)
            finally:
                checks.pop()

        with (
            mock.patch.object(BlockLayout, "encode", encode),
            mock.patch.object(selfcheck, "sample_arguments", sample),
        ):
            yield
        assert self._written, "nothing was encoded"

    @contextlib.contextmanager
    def deciding(self):
        def encode(layout, keys, values, out):
            *given, codes = self._written.pop(0)
            assert max(map(relative_error, given, (keys, values))) < 1e-4
            out.copy_(codes)

        def update(layer, *arguments, original=QuantizedLayer.update, **named):
            return storage.decoded(original(layer, *arguments, **named)[0].span)

        with (
            mock.patch.object(BlockLayout, "encode", encode),
            mock.patch.object(QuantizedLayer, "update", update),
        ):
            yield
        assert not self._written


def run_beside_oracle(model, run):
    """The results of `run(model)`, and of the same with the oracle."""
    oracle, plain = Oracle(), unfused(copy.deepcopy(model))
    with oracle.watching():
        actual = run(model)
    with oracle.deciding():
        return actual, run(plain)


def assert_generates_as_oracle(model, prompt, fmt="int4", steps=4, backend=None, **options):
    """Returns the cache."""

    def run(each):
        cache = with_cache(each, fmt, backend=backend)
        return generate(each, prompt, steps, logits_processor=[force_token], **cache, **options)

    actual, expected = run_beside_oracle(model, run)
    assert_same_steps(torch.stack(actual.logits), torch.stack(expected.logits))
    return actual[CACHE]
