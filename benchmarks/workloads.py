"""The pieces of work that whole models are timed on, and how a Transformers model runs them."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class Workload(NamedTuple):
    batch: int
    prompt_tokens: int
    new_tokens: int


class Speed(NamedTuple):
    """Tokens a second, over the whole batch."""

    decode: float
    prefill: float


Runner = Callable[[Workload], Speed]

SHORT = Workload(batch=1, prompt_tokens=16, new_tokens=64)
MEDIUM = Workload(batch=1, prompt_tokens=512, new_tokens=1)
LONG = Workload(batch=1, prompt_tokens=2048, new_tokens=32)
BATCHED = Workload(batch=8, prompt_tokens=16, new_tokens=32)

# Each published figure is one half of one workload's speed.
FIGURES = {
    "Decode, short context": (SHORT, "decode"),
    "Decode after 2,048 tokens": (LONG, "decode"),
    "Decode at batch 8": (BATCHED, "decode"),
    "Prefill of 512 tokens": (MEDIUM, "prefill"),
    "Prefill of 2,048 tokens": (LONG, "prefill"),
}

# A rival that has spent this long on a workload has averaged its noise, and takes no more turns.
ENOUGH_SECONDS = 20


class Stamps(list[float]):
    """A logits processor that notes the time of each step."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.append(time.perf_counter())
        return scores


def through_generate(model: Any) -> Runner:
    """Run workloads through plain, greedy `generate`, whose own loop counts in the time."""

    def run(workload: Workload) -> Speed:
        batch, prompt_tokens, new_tokens = workload
        seeded = torch.Generator().manual_seed(0)
        prompt = torch.randint(100, 20_000, (batch, prompt_tokens), generator=seeded)
        stamps = Stamps()
        start = time.perf_counter()
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=new_tokens + 1,  # The prompt's own pass gives the first token.
            eos_token_id=None,
            do_sample=False,
            logits_processor=[stamps],
        )
        assert len(stamps) == new_tokens + 1
        return Speed(
            decode=batch * new_tokens / (stamps[-1] - stamps[0]),
            prefill=batch * prompt_tokens / (stamps[0] - start),
        )

    return run


def best_speeds(rivals: Mapping[str, Runner], workload: Workload, turns: int) -> dict[str, Speed]:
    """The rivals take turns, and each keeps its best decode and its best prefill."""
    best = dict.fromkeys(rivals, Speed(0, 0))
    spent = dict.fromkeys(rivals, 0.0)
    for _ in range(turns):
        for label, run in rivals.items():
            if spent[label] < ENOUGH_SECONDS:
                start = time.perf_counter()
                best[label] = Speed(*map(max, best[label], run(workload)))
                spent[label] += time.perf_counter() - start
    return best


def best_figures(rivals: Mapping[str, Runner], turns: int) -> dict[str, dict[str, float]]:
    """Each rival's tokens a second, by the names in FIGURES."""
    workloads = dict.fromkeys(workload for workload, _ in FIGURES.values())
    speeds = {workload: best_speeds(rivals, workload, turns) for workload in workloads}
    return {
        label: {
            figure: getattr(speeds[workload][label], half)
            for figure, (workload, half) in FIGURES.items()
        }
        for label in rivals
    }
