"""A quantized layer holds what Transformers' own layer would, in far fewer bytes."""

import copy
import random

import pytest
import torch
from transformers import DynamicCache

from hf_quant import QuantizedCache
from hf_quant.kv_cache.layers import RECENT_POSITIONS
from support.tiny_configs import tiny_config


def both_caches(fmt, window=None):
    config = tiny_config("mistral", num_hidden_layers=1, sliding_window=window)
    return QuantizedCache(config, fmt), DynamicCache(config=config)


def states(batch, tokens, dtype=torch.float32, size=16):
    return torch.rand(2, batch, 2, tokens, size).to(dtype)


@pytest.mark.parametrize("window", [None, 5, 64, 150])
@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("fmt", ["int8", "int4"])
def test_random_operations(fmt, records, window):
    """A number is within half a step of its own, or two where crops have had it encoded again."""
    caches, pick, batch = both_caches(fmt, window), random.Random(0), 2
    step = 1 / (255 if fmt == "int8" else 15)
    for cache in caches if records else ():
        cache.activate_past_recording()

    def on_both(name, *arguments):
        return [getattr(cache, name)(*arguments) for cache in caches]

    for _ in range(60):
        tokens = pick.choice([1, 1, 7, 20, 64, 65, 200])
        ours, theirs = on_both("update", *states(batch, tokens), 0)
        assert ours[0].shape == theirs[0].shape
        if records or not window:
            on_both("crop", -pick.choice([0, 0, pick.randint(0, tokens - 1)]))
        if (action := pick.randrange(8)) == 0:
            on_both("reorder_cache", torch.randint(batch, (batch,)))
        elif action == 1 and batch < 4:
            on_both("batch_repeat_interleave", 2)
            batch *= 2
        elif action == 2 and batch > 1:
            on_both("batch_select_indices", torch.randperm(batch)[1:])
            batch -= 1
        elif action == 3:
            caches = copy.deepcopy(caches)
        for call in (("get_seq_length",), ("get_mask_sizes", 3, 0), ("get_max_length",)):
            assert len(set(on_both(*call))) == 1
        actual, expected = (cache.layers[0] for cache in caches)
        torch.testing.assert_close(
            actual.decoded(), (expected.keys, expected.values), rtol=0, atol=2 * step
        )


@pytest.mark.parametrize("fmt", ["int8", "int4"])
def test_a_crop_of_the_last_call_leaves_no_trace(fmt):
    cache, _ = both_caches(fmt)
    cache.update(*states(1, 120 + RECENT_POSITIONS[fmt]), 0)
    before = cache.layers[0].decoded()
    cache.update(*states(1, 64), 0)
    cache.crop(-64)
    assert all(map(torch.equal, cache.layers[0].decoded(), before))


@pytest.mark.parametrize("removed", [30, 72, 136, 199, 200, 500])
def test_a_crop_into_the_codes(removed):
    cache, _ = both_caches("int8")
    cache.update(*states(1, 200), 0)
    before, kept = cache.layers[0].decoded(), max(200 - removed, 0)
    cache.crop(-removed)
    assert cache.get_seq_length() == kept
    cache.update(*(new := states(1, 1)), 0)
    for actual, old, added in zip(cache.layers[0].decoded(), before, new, strict=True):
        assert torch.equal(actual, torch.cat([old[:, :, :kept], added], 2))


@pytest.mark.parametrize("fmt", ["int8", "int4"])
def test_cropping_back_to_a_prefix_again_and_again_adds_no_error(fmt):
    cache, _ = both_caches(fmt)
    cache.update(*states(2, 300, torch.bfloat16), 0)
    expected = torch.stack(cache.layers[0].decoded())[..., :100, :]
    for _ in range(3):
        for end in (250, 230, 103, 100):  # a shared document, and a shared system prompt
            cache.update(*states(2, 200, torch.bfloat16), 0)
            cache.crop(end - cache.get_seq_length())
        assert torch.equal(torch.stack(cache.layers[0].decoded()), expected)
        cache.update(*states(2, 200, torch.bfloat16), 0)
        cache.reorder_cache(torch.tensor([1, 0]))
        cache, expected = copy.deepcopy(cache), expected.flip(1)


def test_crops_at_ever_later_places_keep_few_floats():
    cache, _ = both_caches("int8")
    for _ in range(20):
        cache.update(*states(1, 200), 0)
        cache.crop(-100)
    plain, _ = both_caches("int8")
    plain.update(*states(1, cache.get_seq_length()), 0)
    assert plain.nbytes < cache.nbytes < plain.nbytes + states(1, 3 * 64).nbytes


@pytest.mark.parametrize(("fmt", "steps"), [("int8", 255), ("int4", 15)])
def test_the_largest_float16_numbers_stay_finite_through_a_crop(fmt, steps):
    cache, _ = both_caches(fmt)
    given = (states(1, 200) * 4 - 2).clamp(-1, 1).mul(65504).half()
    cache.update(*given, 0)
    cache.crop(-90)
    errors = torch.stack(cache.layers[0].decoded()).float() - given[..., :110, :]
    assert errors.abs().max() < 2 * 65504 / steps


def test_crops_that_cannot_be_made_raise():
    cache, _ = both_caches("int4", window=100)
    cache.update(*states(1, 150), 0)
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)
    with pytest.raises(ValueError, match="minus the number of tokens"):
        cache.crop(3)
    assert cache.get_seq_length() == 150


def test_a_cache_takes_another_batch_size_only_after_a_reset():
    cache, _ = both_caches("int4")
    cache.update(*states(1, 150), 0)
    with pytest.raises(ValueError, match="another model, batch size"):
        cache.update(*states(2, 1), 0)
    cache.reset()
    assert (cache.get_seq_length(), cache.nbytes, cache.is_initialized) == (0, 0, False)
    assert cache.update(*states(2, 1), 0)[0].shape == (2, 2, 1, 16)


@pytest.mark.parametrize(("fmt", "share"), [("int8", 0.55), ("int4", 0.32)])
@pytest.mark.parametrize("prompt", [2048, 4096])
def test_the_bytes_at_every_length_include_the_spare_room(prompt, fmt, share):
    cache, _ = both_caches(fmt)
    cache.update(*states(1, prompt, torch.bfloat16, 64), 0)
    one = states(1, 1, torch.bfloat16, 64)
    for length in range(prompt, prompt + 200):
        assert cache.nbytes <= share * length * one.nbytes
        cache.update(*one, 0)


def test_a_window_frees_what_it_has_passed():
    cache, _ = both_caches("int8", window=256)
    cache.update(*states(1, 5000), 0)
    for _ in range(100):
        cache.update(*states(1, 10), 0)
        assert cache.nbytes < states(1, 256).nbytes * 0.8
