"""Tokens a second in `generate`, for int4 beside bfloat16, at the shapes of real models."""

import copy
import statistics
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from gpu.shapes import REAL_SHAPES, real_config
from gpu.steps import Machine, Result, Step, fused_calls
from hf_quant import HfQuantConfig, quantize

PROMPT_TOKENS, NEW_TOKENS, TURNS = 16, 12, 3
# Deeper layers share the memory of these. They are together over twice the size of a GPU's cache,
# so each weight still comes from memory, and several models fit side by side.
DISTINCT_LAYERS = 4
ENTRANTS = {"bf16": None, "int4": {}, "int4 fused=False": {"fused": False}}


def generation_steps(machine: Machine, layers: int) -> Iterator[Step]:
    for name in list(REAL_SHAPES)[: 1 if machine.tiny else None]:
        for entrant in [] if machine.tiny else ["bf16", "int4"]:
            yield f"generate {name} static {entrant}", speed, name, [entrant], "static", layers
        entrants = ["bf16", "int4"] if machine.tiny else list(ENTRANTS)
        yield f"generate {name} eager", speed, name, entrants, None, layers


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


def deep_model(machine: Machine, name: str, entrant: str, layers: int) -> Any:
    """One random layer, copied."""
    with machine.device:
        config = real_config(name, 1, machine.tiny)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if (settings := ENTRANTS[entrant]) is not None:
        quantize(model, HfQuantConfig("int4", backend="triton", **settings))
    for index in range(1, layers):
        source = model.model.layers[0 if index < DISTINCT_LAYERS else index % DISTINCT_LAYERS]
        shared = [model.config, *(() if index < DISTINCT_LAYERS else source.parameters())]
        layer = copy.deepcopy(source, {id(each): each for each in shared})
        layer.self_attn.layer_idx = index
        model.model.layers.append(layer)
    model.config.num_hidden_layers = layers
    return model


def write(model: Any, batch: int, new: int, cache: str | None, *processors: Any) -> None:
    prompt = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS), device=model.device)
    model.generate(
        prompt,
        max_new_tokens=new,
        do_sample=False,
        logits_processor=[*processors],
        cache_implementation=cache,
    )


def tokens_a_second(model: Any, batch: int, cache: str | None) -> float:
    clock = TokenClock()
    write(model, batch, NEW_TOKENS, cache, clock)
    return round(batch / clock.median_seconds(), 1)


def speed(
    machine: Machine, name: str, entrants: list[str], cache: str | None, layers: int
) -> Result:
    """With a static cache, Transformers compiles the decoding step and replays CUDA graphs."""
    layers = 2 if machine.tiny else layers or REAL_SHAPES[name]["num_hidden_layers"]
    models = {entrant: deep_model(machine, name, entrant, layers) for entrant in entrants}
    batches = [1] if cache or machine.tiny else [1, 8]
    runs = {
        f"{entrant}, batch {batch}": (model, batch)
        for batch in batches
        for entrant, model in models.items()
    }
    new = 2 if machine.tiny else NEW_TOKENS
    for run, (model, batch) in runs.items():
        # With a static cache, one call is the rehearsal, and a CUDA graph replays the later steps.
        steps = 2 if cache else new - 1
        with fused_calls(least=steps if run.startswith("int4,") else 0):
            write(model, batch, new, cache)
    rates: dict[str, list[float]] = {run: [] for run in runs}
    if not machine.tiny:
        machine.wait_for_turn()
        for _ in range(TURNS):  # the entrants take turns, so that a drift affects them alike
            for run, (model, batch) in runs.items():
                rates[run].append(tokens_a_second(model, batch, cache))
    return {"layers": layers, "tokens_a_second": rates}
