"""Each way of generating gives what the unfused model gives, at tier 3 and at tiers 1 and 2."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

from hf_quant.fusion.cache import BLOCK_POSITIONS, GrowingLayer
from support.backends import relative_error
from support.fusion import (
    CACHE,
    FLOAT32_ROUNDING,
    LEFT_PADDED,
    PROMPT,
    assert_generates_as_unfused,
    assert_same_steps,
    generate,
    needs,
    packed_model,
    step_logits,
    unfused_copy,
)
from support.tiny import logits

pytestmark = pytest.mark.filterwarnings("error:hf_quant is using")

PATHS = {"qwen2": {"layers", "head"}, "cohere2": {"attention", "mlp", "head"}}


@pytest.fixture(params=PATHS)
def model(request, calls):
    """A model with a sliding layer and a full one. Only its own tiers may run in the test."""
    settings = {"use_sliding_window": True} if request.param == "qwen2" else {"logit_scale": 1.0}
    yield packed_model(
        request.param,
        sliding_window=6,
        layer_types=["sliding_attention", "full_attention"],
        num_key_value_heads=2,
        tie_word_embeddings=False,
        **settings,
    )
    assert calls.take() == PATHS[request.param]


def assert_same_generation(model, *arguments, **options):
    """Here each model chooses its own tokens."""
    results = []
    for each in (model, unfused_copy(model)):
        torch.manual_seed(1)
        results.append(generate(each, *arguments, **options))
    actual, expected = results
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same_steps(torch.stack(actual.logits), torch.stack(expected.logits))
    return actual


def test_each_number_of_rows_with_left_padding(model):
    for rows in (1, 2, 3, 4, 5, 8, 9, 15, 16, 17):
        mask = (torch.arange(7) >= torch.arange(rows)[:, None] % 6).long()
        prompt = torch.randint(20, 100, (rows, 7)) * mask
        assert_generates_as_unfused(model, prompt=prompt, attention_mask=mask, steps=2)


def test_beams(model):
    assert_same_generation(model, steps=6, num_beams=3, attention_mask=LEFT_PADDED)


@pytest.mark.parametrize("model_type", ["falcon_h1", "deepseek_v32"])
def test_beams_with_cache_layers_that_keep_another_state_too(model_type, calls):
    out = assert_same_generation(packed_model(needs(model_type)), num_beams=3)
    assert "attention" in calls
    assert all(isinstance(layer, GrowingLayer) for layer in out[CACHE].layers)


def test_sampling_draws_the_same_tokens(model):
    """So the first call's comparisons must not use the global generator."""
    assert_same_generation(model, steps=6, do_sample=True, num_return_sequences=2)


def test_streaming(model):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    streamer = Streamer()
    generate(model, PROMPT[:1], 5, streamer=streamer)
    expected = generate(unfused_copy(model), PROMPT[:1], 5).sequences
    assert streamer.pop() is None
    assert torch.equal(torch.cat([each.view(1, -1) for each in streamer], 1), expected)


@pytest.mark.parametrize("way", ["assistant", "prompt lookup"])
def test_drafts_that_are_partly_rejected(way, model, monkeypatch):
    crops, crop = [], DynamicCache.crop
    monkeypatch.setattr(DynamicCache, "crop", lambda *both: (crops.append(both[1]), crop(*both)))
    if way == "assistant":
        assistant = copy.deepcopy(model)
        assistant.model.norm.weight.data[:32] = 0
        settings = {"num_assistant_tokens": 4, "assistant_confidence_threshold": 0}
        assistant.generation_config.update(**settings)
        options = {"assistant_model": assistant}
    else:
        options = {"prompt_lookup_num_tokens": 3}
    prompt = PROMPT[:1].repeat(1, 2)
    actual, expected = (
        generate(model, prompt, 10, **options),
        generate(unfused_copy(model), prompt, 10),
    )
    assert min(crops) < 0
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same_steps(torch.stack(actual.logits), torch.stack(expected.logits))


def two_turns(first, second, cache=None):
    answer = generate(first, attention_mask=LEFT_PADDED, **{CACHE: cache})
    assert cache is None or answer[CACHE] is cache
    prompt = torch.cat([answer.sequences, PROMPT], 1)
    mask = torch.cat([LEFT_PADDED, torch.ones_like(prompt[:, 5:])], 1)
    return step_logits(second, prompt, attention_mask=mask, **{CACHE: answer[CACHE]}), answer[CACHE]


@pytest.mark.parametrize("given", ["none", "with a config", "without a config"])
def test_a_second_turn_continues_the_cache(given, model):
    def new_cache():
        config = model.config if given == "with a config" else None
        return None if given == "none" else DynamicCache(config=config)

    ordinary = unfused_copy(model)
    expected, expected_cache = two_turns(ordinary, ordinary, new_cache())
    for models in [(model, ordinary), (ordinary, model), (model, model)]:
        actual, cache = two_turns(*models, new_cache())
        assert_same_steps(actual, expected)
        assert type(cache) is DynamicCache and cache.get_seq_length() == 5 + 4 + 5 + 3
        for layer, other in zip(cache.layers, expected_cache.layers, strict=True):
            assert isinstance(layer, GrowingLayer)
            assert relative_error(layer.keys, other.keys) < FLOAT32_ROUNDING
            assert relative_error(layer.values, other.values) < FLOAT32_ROUNDING


def test_copies_of_a_prompts_cache_continue_separately(model):
    cache = DynamicCache(config=model.config)
    logits(model, PROMPT[:, :3], **{CACHE: cache})
    for prompt in (PROMPT, torch.cat([PROMPT[:, :3], PROMPT], 1)):
        actual = step_logits(model, prompt, **{CACHE: copy.deepcopy(cache)})
        assert_same_steps(actual, step_logits(unfused_copy(model), prompt))


def test_a_cache_from_inference_mode_continues_outside_it(model):
    cache = DynamicCache(config=model.config)
    with torch.inference_mode():
        model(PROMPT[:, :3], **{CACHE: cache})
    assert_same_steps(step_logits(model, **{CACHE: cache}), step_logits(unfused_copy(model)))


def test_a_generation_that_outgrows_its_buffer(model):
    prompt = torch.randint(20, 100, (2, BLOCK_POSITIONS - 3))
    assert_generates_as_unfused(model, prompt=prompt, steps=6)


def test_a_prompt_in_chunks(model):
    assert_generates_as_unfused(model, prompt=PROMPT.repeat(1, 3), prefill_chunk_size=4)


def test_no_cache(model):
    assert_generates_as_unfused(model, use_cache=False, attention_mask=LEFT_PADDED)


def test_packed_sequences_and_masks_of_the_callers_own(model):
    visible = (torch.rand(2, 1, 5, 5) > 0.5) | torch.eye(5, dtype=torch.bool)
    for inputs in [
        {"position_ids": torch.tensor([[0, 1, 0, 1, 2]] * 2), "use_cache": False},
        {"attention_mask": visible},
        {"attention_mask": torch.randn(2, 1, 5, 5).masked_fill(~visible, -torch.inf)},
        {"is_causal": False},
    ]:
        actual, expected = (logits(each, PROMPT, **inputs) for each in (model, unfused_copy(model)))
        assert relative_error(actual, expected) < FLOAT32_ROUNDING
        assert relative_error(actual, logits(model, PROMPT)) > 0.01


@pytest.mark.parametrize("mask", [None, LEFT_PADDED], ids=["unpadded", "padded"])
def test_a_static_cache_keeps_tiers_1_and_2(mask, calls):
    model = packed_model("mistral", sliding_window=6)
    actual = step_logits(model, attention_mask=mask, **{CACHE: StaticCache(model.config, 12)})
    assert calls.take() == {"attention", "mlp", "head"}
    assert_same_steps(actual, step_logits(unfused_copy(model), attention_mask=mask))
