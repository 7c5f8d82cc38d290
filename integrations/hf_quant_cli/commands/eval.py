"""`hf-quant eval`."""

import json
import math
import time
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from hf_quant import host
from hf_quant.calibration import sampled_text
from hf_quant.reporting import report

from .. import hub, plot
from ..evaluation import compare, cut_windows, layer_errors
from ..meta_model import float_outline
from ..model_ref import Source
from ..settings import read_config
from ..texts import read_texts

SEED = 1  # not calibration's, or a calibrated model would be judged on the text that it has seen
LAYER_WINDOWS = 2
PROMPT_TOKENS, NEW_TOKENS, TURNS = 128, 32, 3


def run(arguments: Namespace) -> None:
    if arguments.plot:
        plot.check(arguments.plot)
    config = read_config(arguments)
    source = Source(arguments.model, arguments)
    if not sampled_text.can_write(float_outline(source)):
        raise ValueError(f"eval needs a causal language model, and {source.name} is not one.")
    origin = _find_original(source, arguments)
    windows = _read_windows(source, arguments) if arguments.text else None
    model = source.load(config, device_map="auto")
    origin.dtype = str(model.dtype).removeprefix("torch.")
    original = origin.load(device_map="auto")
    if windows is None:
        windows = _write_windows(original, arguments)

    quality = asdict(compare(original, model, tqdm(windows, desc="Comparing")))
    perplexities = quality.pop("original_perplexity"), quality.pop("perplexity")
    sides = [
        {"name": each.name, "nbytes": report(loaded).nbytes, "perplexity": perplexity, **speed}
        for each, loaded, perplexity, speed in zip(
            (origin, source),
            (original, model),
            perplexities,
            _speeds([original, model], windows[0]),
            strict=True,
        )
    ]
    results = {
        "text": arguments.text,
        **quality,
        "dtype": origin.dtype,
        "backends": sorted({each.backend for each in report(model).entries if each.backend}),
        "original": sides[0],
        "quantized": sides[1],
        "layer_errors": layer_errors(original, model, windows[:LAYER_WINDOWS]),
    }
    print(json.dumps(_finite(results), indent=2) if arguments.json else _table(results))
    if arguments.plot:
        plot.draw(results["layer_errors"], source.name, arguments.plot)


def _find_original(source: Source, arguments: Namespace) -> Source:
    if not source.quantization:
        if arguments.original:
            raise ValueError(
                f"{source.name} is float, so it is the original: leave out --original."
            )
        return source
    name = arguments.original or hub.original_in_card(source)
    if not name:
        raise ValueError(f"{source.name} does not name its float original. Give --original.")
    origin = Source(name, arguments)
    origin.require_float()
    return origin


def _read_windows(source: Source, arguments: Namespace) -> list[Tensor]:
    positions = getattr(source.config.get_text_config(), "max_position_embeddings", None) or 0
    length = min(arguments.window, positions) if positions > 1 else arguments.window
    windows = cut_windows(source.tokenizer(), read_texts(arguments.text), length, arguments.tokens)
    if not windows:
        raise ValueError(f"{arguments.text} is too short: it needs at least two tokens.")
    return windows


def _write_windows(original: Any, arguments: Namespace) -> list[Tensor]:
    enough = sampled_text.LENGTH * math.ceil(arguments.tokens / sampled_text.LENGTH)
    with tqdm(total=enough, desc="Writing text", unit="token") as progress:
        sequences = sampled_text.write(original, enough, progress, SEED)
    windows, left = [], arguments.tokens
    for sequence in sequences:
        windows += sequence[:left].split(arguments.window)
        left = max(left - len(sequence), 0)
    return [window for window in windows if len(window) > 1]


def _speeds(models: list[Any], window: Tensor) -> list[dict[str, float]]:
    """The best of a few turns. They alternate, so that a busy spell slows both models."""
    prompt = window[:PROMPT_TOKENS]
    turns = [[_time(model, prompt) for model in models] for _ in range(TURNS)]
    return [
        {name: max(turn[name] for turn in own) for name in own[0]}
        for own in zip(*turns, strict=True)
    ]


def _time(model: Any, prompt: Tensor) -> dict[str, float]:
    def seconds(tokens: Tensor, new: int) -> float:
        tokens = tokens[None].to(host.execution_device(model))
        generate = partial(model.generate, attention_mask=torch.ones_like(tokens), do_sample=False)
        start = time.perf_counter()
        generate(tokens, min_new_tokens=new, max_new_tokens=new, num_beams=1).cpu()
        return time.perf_counter() - start

    return {
        "prefill_tokens_per_second": len(prompt) / seconds(prompt, 1),
        "decode_tokens_per_second": NEW_TOKENS / seconds(prompt[:1], NEW_TOKENS),
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _table(results: dict[str, Any]) -> str:
    def pair(label: str, key: str, digits: int, unit: float = 1) -> str:
        cells = (f"{results[side][key] / unit:12.{digits}f}" for side in ("original", "quantized"))
        return f"{label:18}{''.join(cells)}"

    errors = results["layer_errors"]
    worst = sorted(errors, key=errors.get, reverse=True)[:3]
    lines = [
        f"Against {results['original']['name']}, in {results['dtype']}, "
        f"on {results['tokens']} tokens of {results['text'] or 'its own text'}.",
        "",
        f"{'':18}{'original':>12}{'quantized':>12}",
        pair("size (MiB)", "nbytes", 1, 2**20),
        pair("perplexity", "perplexity", 3),
        f"{'KL (nats a token)':30}{results['kl']:12.4f}",
        f"{'top-1 agreement':30}{results['top1_agreement']:12.1%}",
        pair("prefill tokens/s", "prefill_tokens_per_second", 1),
        pair("decode tokens/s", "decode_tokens_per_second", 1),
        f"{'backend':30}{', '.join(results['backends']) or 'none':>12}",
    ]
    if worst:
        lines += ["", "Largest errors in a layer's output:"]
        lines += [f"{errors[name]:7.1%}  {name}" for name in worst]
    return "\n".join(lines)
