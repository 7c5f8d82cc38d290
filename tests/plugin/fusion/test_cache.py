"""A growing cache layer does whatever Transformers' own does, but without copying."""

import copy
import pickle
import random

import pytest
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_quant.fusion.cache import BLOCK_POSITIONS, EXTENDED_LAYERS, GrowingLayer, make_growing
from support.tiny_configs import tiny_config

CONFIG = tiny_config("gemma2", sliding_window=6)  # a sliding layer, then a full one


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def new_cache(extended=None):
    cache = DynamicCache(config=CONFIG)
    if extended:
        is_sliding = issubclass(extended, DynamicSlidingWindowLayer)
        cache.layers[1] = extended(sliding_window=6) if is_sliding else extended()
    return cache


def growing_cache(extended=None):
    cache = new_cache(extended)
    make_growing(cache)
    assert all(isinstance(layer, GrowingLayer) for layer in cache.layers)
    return cache


def update(cache, keys):
    """The values are narrower than the keys, as DeepSeek's are."""
    return [each for index in (0, 1) for each in cache.update(keys, -keys[..., :3], index)]


def contents(cache):
    return [each for layer in cache.layers for each in (layer.keys, layer.values)]


def assert_equal(first, second):
    assert len(first) == len(second) and all(map(torch.equal, first, second))


def scale_in_place(cache):
    for tensor in contents(cache):
        tensor.mul_(2)


def assign(cache):
    for layer in cache.layers:
        layer.keys = layer.keys + 1


@pytest.mark.parametrize("records_past", [False, True])
@pytest.mark.parametrize(("seed", "extended"), list(enumerate([None] * 4 + EXTENDED_LAYERS)))
def test_any_sequence_of_operations(seed, extended, records_past):
    chance, ours, theirs = random.Random(seed), growing_cache(extended), new_cache(extended)
    batch, held = 2, []
    for cache in (ours, theirs) if records_past else ():
        cache.activate_past_recording()
    for _ in range(60):
        tokens = chance.choice([1, 1, 1, 2, 7, 50])
        keys, order = (
            torch.randn(batch, 2, tokens, 4),
            torch.randint(batch, (chance.randint(1, 3),)),
        )
        # With a recorded past, early releases return more keys than they tell the mask of.
        lengths = [theirs.get_mask_sizes(tokens, index)[0] for index in (0, 0, 1, 1)]
        given, expected = update(ours, keys), zip(update(theirs, keys), lengths, strict=True)
        assert_equal(given, [each[:, :, -length:] for each, length in expected])
        held.append((given, copy.deepcopy(given)))
        operations = [
            *[lambda cache: None] * 4,
            lambda cache, order=order: cache.reorder_cache(order),
            lambda cache, order=order: cache.batch_select_indices(order),
            lambda cache, repeats=1 + (batch < 3): cache.batch_repeat_interleave(repeats),
            assign,
            scale_in_place,
        ]
        # A hybrid layer cannot crop before it has a convolution's state.
        if records_past and not hasattr(extended, "update_conv_state"):
            operations += [lambda cache, n=n: cache.crop(n) for n in (0, -1, -tokens)]
        operation = chance.choice(operations)
        if operation is scale_in_place:
            held.clear()  # an edit in place is meant to show
        operation(ours), operation(theirs)
        batch = len(theirs.layers[0].keys)
        for index in (0, 1):
            assert ours.get_seq_length(index) == theirs.get_seq_length(index)
            assert ours.get_mask_sizes(3, index) == theirs.get_mask_sizes(3, index)
        if chance.random() < 0.3:
            assert_equal(contents(ours), contents(theirs))
    for given, as_it_was in held:
        assert_equal(given, as_it_was)
    assert list(map(type, copy.deepcopy(ours).layers)) == list(map(type, theirs.layers))


def test_a_step_copies_nothing_until_the_buffer_is_full():
    cache, step = growing_cache(), torch.ones(1, 2, 1, 4)
    # The results are kept, so that no address can be used twice.
    results = [update(cache, step) for _ in range(2 * BLOCK_POSITIONS)]
    assert len({each[2].data_ptr() for each in results}) == 2
    sliding = cache.layers[0].keys
    assert sliding.untyped_storage().nbytes() <= BLOCK_POSITIONS * step.nbytes


@pytest.mark.parametrize("batch", [128, 2048])
def test_a_large_batch_of_short_sequences_has_little_spare_room(batch):
    ours, theirs = growing_cache(), new_cache()
    for tokens in (8, *[1] * 20):
        keys = torch.randn(batch, 2, tokens, 4)
        assert_equal(update(ours, keys), update(theirs, keys))
        held = ours.layers[1].keys
        assert held.untyped_storage().nbytes() <= 2 * held.nbytes


def test_a_window_lets_go_of_a_long_prompt_at_the_next_step():
    cache, step = growing_cache(), torch.ones(1, 2, 1, 4)
    update(cache, torch.ones(1, 2, 8 * BLOCK_POSITIONS, 4))
    update(cache, step)
    assert cache.layers[0].keys.untyped_storage().nbytes() <= BLOCK_POSITIONS * step.nbytes


def test_a_cache_is_used_again_after_a_reset():
    ours, theirs = growing_cache(), DynamicCache(config=CONFIG)
    for cache in (ours, theirs):
        update(cache, torch.ones(1, 2, 3, 4))
        cache.reset()
    keys = torch.randn(1, 2, 2, 4)
    assert_equal(update(ours, keys), update(theirs, keys))
    assert ours.get_seq_length(1) == theirs.get_seq_length(1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_has_transformers_own_layers_and_no_spare_room(duplicate):
    cache = growing_cache()
    update(cache, torch.randn(1, 2, 9, 4))
    other = duplicate(cache)
    assert [type(layer) for layer in other.layers] == [DynamicSlidingWindowLayer, DynamicLayer]
    assert_equal(contents(other), contents(cache))
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in contents(other))
    assert other.get_seq_length() == 9 and b"hf_quant" not in pickle.dumps(cache)


def test_gradients_flow_through_a_cache_that_was_filled_without():
    cache, keys = growing_cache(), torch.randn(1, 2, 2, 4, requires_grad=True)
    update(cache, torch.ones(1, 2, 3, 4))
    with torch.enable_grad():
        loss = update(cache, keys)[2].square().sum()
    update(cache, torch.ones(1, 2, 1, 4))
    assert torch.equal(torch.autograd.grad(loss, keys)[0], 2 * keys)


def test_keys_of_another_dtype_are_promoted_and_another_batch_raises():
    ours, theirs = growing_cache(), DynamicCache(config=CONFIG)
    for keys in (torch.randn(1, 2, 3, 4).bfloat16(), torch.randn(1, 2, 1, 4)):
        assert_equal(update(ours, keys), update(theirs, keys))
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        update(ours, torch.ones(2, 2, 1, 4))
