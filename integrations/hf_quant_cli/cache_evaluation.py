"""What a quantized cache loses and saves, against the same model with a float cache."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from hf_quant import QuantizedCache, host

from .evaluation import per_token

# Positions are encoded only at multiples of this length. So in steps that start there, each token
# sees exactly the codes and floats that it would see if it were generated alone.
STEP = 16


@dataclass(frozen=True)
class CacheComparison:
    tokens: int  # How many were predicted.
    kl: float  # KL(float cache || quantized cache), in nats a token.
    top1_agreement: float
    context: int  # The longest window, at whose end the two sizes were taken.
    nbytes: int  # With its spare room.
    float_nbytes: int  # Without.


@torch.no_grad()
def run_through(model: Any, cache: Cache, tokens: Tensor, keep: int = 0) -> Tensor:
    """Add 1-D `tokens` to the cache. Returns the logits of the last `keep` of them, or of all."""
    inputs = {"input_ids": tokens[None].to(host.execution_device(model)), "use_cache": True}
    if keep and host.takes_argument(model, "logits_to_keep"):
        inputs["logits_to_keep"] = keep
    return model(**inputs, **{host.cache_argument(model): cache}).logits[0, -keep:]


def predictions(model: Any, cache: Cache, tokens: Tensor, step: int = STEP) -> Tensor:
    """The log-probabilities that follow each of `tokens`, which are decoded through the cache."""
    logits = [run_through(model, cache, each).cpu() for each in tokens.split(step)]
    return torch.cat(logits).log_softmax(-1, dtype=torch.float32)


def float_nbytes(cache: Cache) -> int:
    tensors = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values"))
    return sum(each.nbytes for each in tensors if each is not None)


def compare_caches(model: Any, format: str, windows: Iterable[Tensor]) -> CacheComparison:
    """The first half of each window is a prompt, and the rest is decoded and compared."""
    sums, count, sizes = torch.zeros(2, dtype=torch.float64), 0, (0, 0, 0)
    for window in windows:
        prompt = len(window) // 2 // STEP * STEP
        caches = DynamicCache(config=model.config), QuantizedCache(model.config, format)
        for cache in caches if prompt else ():
            run_through(model, cache, window[:prompt], keep=1)
        for step in window[prompt:].split(STEP):
            expected, actual = (predictions(model, cache, step) for cache in caches)
            sums += per_token(expected, actual, step[:, None].cpu())[:2].sum(1, dtype=torch.float64)
            count += len(step)
        sizes = max(sizes, (len(window), caches[1].nbytes, float_nbytes(caches[0])))
    kl, agreement = (sums / count).tolist()
    return CacheComparison(count, kl, agreement, *sizes)
