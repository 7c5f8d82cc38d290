"""Continuous batching has a cache and an attention of its own, so whole layers step aside."""

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from hf_quant import HfQuantConfig
from hf_quant.fusion import installing
from support.tiny import load

PROMPTS = [[5, 9, 7], [3, 4, 8, 2, 6]]


def test_it_gives_the_tokens_of_generate_and_says_once_what_is_not_fused(llama):
    model = load(llama, "int4")
    greedy = GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    room = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    installing._warn_of_continuous_batching.cache_clear()
    with pytest.warns(UserWarning, match="Continuous batching keeps its own cache") as warned:
        answers = model.generate_batch(PROMPTS, greedy, room, progress_bar=False)
    assert sum("hf_quant" in str(each.message) for each in warned) == 1
    for prompt, answer in zip(PROMPTS, answers.values(), strict=True):
        expected = model.generate(torch.tensor([prompt]), greedy)[0, len(prompt) :]
        assert answer.generated_tokens == expected.tolist()


def test_it_says_that_kv_cache_has_no_effect_without_fusion_too(llama):
    model = load(llama, HfQuantConfig(kv_cache="int8", fused=False))
    room = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    with pytest.warns(UserWarning, match="kv_cache='int8' has no effect under continuous batching"):
        model.init_continuous_batching(continuous_batching_config=room)
