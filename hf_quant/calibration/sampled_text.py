"""Calibration text that a generative model writes for itself."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from .. import host

LENGTH = 128  # many short texts cover more topics than a few long ones, and are quicker to write
AT_ONCE = 64  # sequences; more would be quicker, but their cache can outgrow a small model


def can_write(model: Any) -> bool:
    """Whether the model can sample text from nothing."""
    return (
        isinstance(model, PreTrainedModel)
        and model.can_generate()
        and not getattr(model.config, "is_encoder_decoder", False)
        and model.main_input_name == "input_ids"
    )


def write(model: Any, tokens: int, progress: Any, seed: int = 0) -> list[Tensor]:
    """Sequences of about `tokens` in all, sampled from a fixed seed.

    Unlikely tokens are not filtered out: tidier text is narrower, and calibrates worse.
    """
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or LENGTH
    length = min(LENGTH, positions) if positions > 2 else LENGTH
    generator = torch.Generator().manual_seed(seed)
    first = getattr(config, "bos_token_id", None)
    sequences: list[Tensor] = []

    def sample(_: Tensor, scores: Tensor) -> Tensor:
        # `generate` would sample from the global random state. So this samples from our generator,
        # and returns scores in which the sampled token wins a greedy step.
        cumulative = scores.float().softmax(-1).cumsum_(-1)
        draws = torch.rand(len(scores), 1, generator=generator, dtype=torch.float32)
        picks = torch.searchsorted(cumulative, draws.to(scores.device) * cumulative[:, -1:])
        progress.update(len(scores))
        return torch.zeros_like(scores).scatter_(1, picks.clamp_(max=scores.shape[1] - 1), 1)

    own_settings = model.generation_config
    # With blank settings no penalty applies, and the text runs on past an end-of-text token.
    model.generation_config = GenerationConfig(max_length=length, do_sample=False)
    try:
        while (count := min(AT_ONCE, -(-tokens // length) - len(sequences))) > 0:
            # Tokenizers put common words first. Some models need their start token, and others
            # take it as the start of a chat, so half the sequences have it.
            common = min(config.vocab_size, max(1000, config.vocab_size // 4))
            prompts = torch.randint(common, (count, 2), generator=generator)
            if isinstance(first, int) and 0 <= first < config.vocab_size:
                prompts[::2, 0] = first
            prompts = prompts.to(host.execution_device(model))
            progress.update(prompts.numel())
            written = model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                disable_compile=True,
                logits_processor=LogitsProcessorList([sample]),
            )
            sequences.extend(written.cpu())
    finally:
        model.generation_config = own_settings
    return sequences


def noise(model: Any, like: list[Tensor]) -> list[Tensor]:
    """Random tokens, a third as many as in `like`, and common ones more often. They cost nothing to
    write, and stand in for the kinds of text that a model never writes by itself."""
    size = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(len(like) // 3, len(like[0]), generator=generator, dtype=torch.float32)
    tokens = (100 * ((1 + size / 100) ** draws - 1)).long().clamp_(max=size - 1)
    return list(tokens)
