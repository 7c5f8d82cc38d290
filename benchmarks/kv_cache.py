"""The quantized cache's loss, size, recall and speed, beside Transformers' quantized cache."""

import argparse
import copy
import itertools
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from models import load
from size_and_loss import stored_bytes
from timing import GRANITE, SMOL, SMOL_LARGE, machine, print_table
from torch import Tensor

import hf_quant
from hf_quant import HfQuantConfig, host
from hf_quant_cli.cache_evaluation import float_nbytes, predictions, run_through
from hf_quant_cli.evaluation import per_token

FLOAT, PEER = "float", "Transformers int4 (quanto)"
NUDGED = "float, one value in 100 a last bit off"
PROMPT_TOKENS, SCORED_TOKENS = 2048, 512
# 64 steps include one encoding of a block. The peer's steps are far slower, and all alike.
TIMED_TOKENS, PEER_TIMED_TOKENS, TURNS = 64, 4, 4
THINGS = """door safe gate box car tower boat desk garden kitchen bridge castle library hotel piano
    truck island museum farm cellar bicycle church garage forest mirror ladder window bakery airport
    school factory tunnel"""

CacheMakers = dict[str, Callable[[], Any]]


def cache_makers(config: Any, with_peer: bool) -> CacheMakers:
    makers: CacheMakers = {
        FLOAT: lambda: transformers.DynamicCache(config=config),
        "int8": lambda: hf_quant.QuantizedCache(config, "int8"),
        "int4": lambda: hf_quant.QuantizedCache(config, "int4"),
    }
    if with_peer:
        makers[PEER] = lambda: transformers.QuantizedCache("quanto", config, nbits=4)
    return makers


@torch.no_grad()
def filled(cache: Any, states: list[tuple[Tensor, Tensor]]) -> Any:
    """Every cache lets a prompt attend to itself in float, so one prompt's states serve all."""
    for index, (keys, values) in enumerate(states):
        cache.update(keys, values, index)
    return cache


def nudged(states: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Almost the same states. Their KL is what the model's own rounding makes of any change."""
    changed = [
        (keys, values.clone(memory_format=torch.contiguous_format)) for keys, values in states
    ]
    for _, values in changed:
        values.view(torch.uint8).flatten()[:: 100 * values.itemsize] ^= 1
    return changed


def nbytes(cache: Any) -> int:
    if isinstance(cache, hf_quant.QuantizedCache):
        return cache.nbytes
    packed = (
        getattr(layer, f"_quantized_{name}", None)
        for layer in cache.layers
        for name in ("keys", "values")
    )
    return float_nbytes(cache) + sum(stored_bytes(each) for each in packed if each is not None)


def planted_text(tokenizer: Any, text: str) -> tuple[Tensor, list[tuple[list[int], list[int]]]]:
    """Tokens that have a code for each of 32 things early on, and each question with its answer."""

    def encode(words: str) -> list[int]:
        return tokenizer(words, add_special_tokens=False, verbose=False).input_ids

    filler, numbers = iter(encode(text[:40_000])), random.Random(0)
    tokens: list[int] = []
    questions = []
    for thing in THINGS.split():
        start = f"\nThe code for the {thing} is"
        question = encode(start)
        answer = encode(f"{start} {numbers.randrange(10_000, 100_000)}")[len(question) :]
        tokens += [*itertools.islice(filler, 8), *question, *answer, *encode(".\n")]
        questions.append((question, answer))
    tokens += filler
    if len(tokens) < PROMPT_TOKENS + SCORED_TOKENS:
        raise SystemExit(f"The text needs about {PROMPT_TOKENS + SCORED_TOKENS} tokens.")
    return torch.tensor(tokens[: PROMPT_TOKENS + SCORED_TOKENS]), questions


def recalls(model: Any, cache: Any, question: list[int], answer: list[int]) -> bool:
    """Whether greedy decoding would give the whole answer. The cache is left as it was."""
    cache = copy.copy(cache)
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    logits = run_through(model, cache, torch.tensor(question + answer[:-1]), keep=len(answer))
    return logits.argmax(-1).tolist() == answer


def loss_table(name: str, model: Any, makers: CacheMakers, text: str) -> None:
    tokens, questions = planted_text(transformers.AutoTokenizer.from_pretrained(name), text)
    prompt, scored = tokens[:PROMPT_TOKENS], tokens[PROMPT_TOKENS:]
    run_through(model, first := makers[FLOAT](), prompt, keep=1)
    states = [(layer.keys, layer.values) for layer in first.layers]
    rows, expected = [], None
    for label, make in (*makers.items(), (NUDGED, makers[FLOAT])):
        cache = filled(make(), nudged(states) if label == NUDGED else states)
        share = nbytes(cache) / float_nbytes(first)
        found = sum(recalls(model, cache, *each) for each in questions)
        actual = predictions(model, cache, scored)
        expected = actual if expected is None else expected
        kl, agreement = per_token(expected, actual, scored[:, None])[:2].mean(1).tolist()
        rows.append([label, share, f"{kl:.5f}", f"{agreement:.1%}", f"{found} of {len(questions)}"])
    title = f"{Path(name).name}, {SCORED_TOKENS} tokens after {PROMPT_TOKENS}"
    print_table(title, ["Cache", "Bytes", "Added KL", "Same first choice", "Codes recalled"], rows)


def decode_speed(model: Any, cache: Any, steps: int) -> float:
    """Tokens a second through `generate`. The first step, which may move the cache, is left out."""
    times = []

    def note_time(_: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return scores

    tokens = torch.full((1, cache.get_seq_length() + 1), 100)
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        min_new_tokens=steps + 1,
        max_new_tokens=steps + 1,
        do_sample=False,
        logits_processor=[note_time],
        **{host.cache_argument(model): cache},
    )
    return steps / (times[-1] - times[0])


def speed_table(name: str, model: Any, makers: CacheMakers, context: int) -> None:
    """The caches hold random numbers, on which no kernel's time depends."""
    run_through(model, first := makers[FLOAT](), torch.tensor([100]))
    _, heads, _, size = first.layers[0].keys.shape
    states = [tuple(torch.randn(2, 1, heads, context, size, dtype=model.dtype))] * len(first.layers)
    best = dict.fromkeys(makers, 0.0)
    for turn, (label, make) in itertools.product(range(TURNS), makers.items()):
        if label != PEER or turn < 2:
            steps = PEER_TIMED_TOKENS if label == PEER else TIMED_TOKENS
            best[label] = max(best[label], decode_speed(model, filled(make(), states), steps))
    rows = [[label, speed, speed / best[FLOAT]] for label, speed in best.items()]
    title = f"{Path(name).name}, decoding after {context} tokens"
    print_table(title, ["Cache", "Tokens a second", f"Against {FLOAT}"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=[SMOL, SMOL_LARGE, GRANITE], help="float or quantized")
    add("--text", type=Path, help="plain text, for the table of loss, size and recall")
    add("--contexts", nargs="*", type=int, default=[4096], help="for the table of speeds")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    add("--no-peer", action="store_true", help="leave out Transformers' quantized cache")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    for name in arguments.models:
        model = load(name, HfQuantConfig(backend="native"), getattr(torch, arguments.dtype))
        makers = cache_makers(model.config, not arguments.no_peer)
        if arguments.text:
            loss_table(name, model, makers, arguments.text.read_text(encoding="utf-8"))
        for context in arguments.contexts:
            speed_table(name, model, makers, context)


if __name__ == "__main__":
    main()
