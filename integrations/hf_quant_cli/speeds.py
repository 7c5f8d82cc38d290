"""The speeds that `hf-quant eval` gives for a quantized model and its original."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_quant import host

from .encoder_evaluation import first_output
from .evaluation import Window, text_tokens

PROMPT_TOKENS, NEW_TOKENS, TURNS = 128, 32, 3

Speeds = dict[str, float]  # The keys are those of `--json`.


def generating_speeds(models: list[Any], window: Tensor) -> list[Speeds]:
    """How fast each language model reads the start of the window, and writes new tokens."""
    prompt = window[:PROMPT_TOKENS]

    def measure(model: Any) -> Speeds:
        return {
            "prefill_tokens_per_second": len(prompt) / _seconds_to_generate(model, prompt, 1),
            "decode_tokens_per_second": (
                NEW_TOKENS / _seconds_to_generate(model, prompt[:1], NEW_TOKENS)
            ),
        }

    return _best_of_turns(models, measure)


def reading_speeds(models: list[Any], window: Window) -> list[Speeds]:
    """How fast each encoder or encoder-decoder makes one pass over the window."""

    def measure(model: Any) -> Speeds:
        start = time.perf_counter()
        first_output(model, window)
        seconds = time.perf_counter() - start
        return {"prefill_tokens_per_second": len(text_tokens(window)) / seconds}

    return _best_of_turns(models, measure)


def _best_of_turns(models: list[Any], measure: Callable[[Any], Speeds]) -> list[Speeds]:
    """The models take turns, so that a busy spell of the machine slows them all."""
    turns = [[measure(model) for model in models] for _ in range(TURNS)]
    return [
        {name: max(turn[name] for turn in own) for name in own[0]}
        for own in zip(*turns, strict=True)
    ]


def _seconds_to_generate(model: Any, prompt: Tensor, new_tokens: int) -> float:
    tokens = prompt[None].to(host.execution_device(model))
    generate = partial(model.generate, attention_mask=torch.ones_like(tokens), do_sample=False)
    start = time.perf_counter()
    generate(tokens, min_new_tokens=new_tokens, max_new_tokens=new_tokens, num_beams=1).cpu()
    return time.perf_counter() - start
