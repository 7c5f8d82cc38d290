"""Tokens a second in `generate`, for int4 beside bfloat16, at the shapes of real models."""

import copy
import statistics
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from gpu.shapes import REAL_SHAPES, real_config
from gpu.steps import Machine, Result, Step
from hf_quant import HfQuantConfig, quantize

PROMPT_TOKENS, NEW_TOKENS, TURNS = 16, 16, 2


def generation_steps(machine: Machine, layers: int) -> Iterator[Step]:
    for name in list(REAL_SHAPES)[: 1 if machine.tiny else None]:
        for weights in ("bf16", "int4"):
            for cache in ["eager"] if machine.tiny else ["static", "eager"]:
                yield f"generate {name} {weights} {cache}", speed, name, weights, cache, layers


class TokenClock:
    """A logits processor that notes when the GPU reaches each token, without waiting for it."""

    def __init__(self) -> None:
        self.events: list[torch.cuda.Event] = []

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.events.append(torch.cuda.Event(enable_timing=True))
        self.events[-1].record()
        return scores

    def median_seconds(self) -> float:
        torch.cuda.synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in pairwise(self.events)) / 1e3


def deep_model(machine: Machine, name: str, weights: str, layers: int) -> Any:
    """One random layer, copied. Each copy has its own memory, so speed is that of a real model."""
    with machine.device:
        config = real_config(name, 1, machine.tiny)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if weights != "bf16":
        quantize(model, HfQuantConfig(weights, backend="triton"))
    for index in range(1, layers):
        layer = copy.deepcopy(model.model.layers[0], {id(model.config): model.config})
        layer.self_attn.layer_idx = index
        model.model.layers.append(layer)
    model.config.num_hidden_layers = layers
    return model


def speed(machine: Machine, name: str, weights: str, cache: str, layers: int) -> Result:
    """With a static cache, Transformers compiles the decoding step and replays CUDA graphs."""
    layers = 2 if machine.tiny else layers or REAL_SHAPES[name]["num_hidden_layers"]
    model = deep_model(machine, name, weights, layers)
    settings = {"cache_implementation": "static"} if cache == "static" else {}
    batches = [1] if cache == "static" or machine.tiny else [1, 8]

    def write(batch: int, *processors: Any) -> None:
        prompt = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS), device=model.device)
        new = 2 if machine.tiny else NEW_TOKENS
        model.generate(
            prompt, max_new_tokens=new, do_sample=False, logits_processor=[*processors], **settings
        )

    def tokens_a_second(batch: int) -> float:
        clock = TokenClock()
        write(batch, clock)
        return batch / clock.median_seconds()

    start = time.perf_counter()
    for batch in batches:
        write(batch)
    result = {"layers": layers, "first_calls_seconds": round(time.perf_counter() - start, 1)}
    if not machine.tiny:
        machine.wait_for_turn()
        for batch in batches:
            rates = [round(tokens_a_second(batch), 1) for _ in range(TURNS)]
            result[f"tokens_a_second, batch {batch}"] = rates
    return result | {"gib": round(model.get_memory_footprint() / 2**30, 1)}
