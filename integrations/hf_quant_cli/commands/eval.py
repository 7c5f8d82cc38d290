"""`hf-quant eval`."""

import json
import math
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import tqdm

from hf_quant import host
from hf_quant.calibration import sampled_text
from hf_quant.calibration.tokenizing import Tokenizers, reads_media
from hf_quant.calibration.windows import split_into_windows
from hf_quant.checkpoint.card_metadata import original_in_card
from hf_quant.checkpoint.model_ref import ModelRef
from hf_quant.data import Reader
from hf_quant.reporting import report

from .. import plot
from ..cache_evaluation import compare_caches
from ..encoder_evaluation import measure_drift, with_decoder_input
from ..evaluation import InputsWindow, Window, compare, layer_errors, text_tokens, unmeasured_parts
from ..named_model import NamedModel
from ..settings import read_config
from ..speeds import generating_speeds, reading_speeds
from ..text_windows import read_windows
from ..weights_check import check_weights
from ..wide_products import quick_products

# With calibration's seed, a calibrated model would be judged on the text that it has seen.
SEED = 1
LAYER_WINDOWS = 2
SPLITS = ("validation", "test", "train")  # Calibration reads "train", so that comes last.

# The figures that compare the two models, and then those of each one.
Results = tuple[dict[str, Any], list[dict[str, float]]]


def run(arguments: Namespace) -> None:
    if arguments.plot:
        plot.check(arguments.plot)
    if arguments.text_column and not arguments.text:
        raise ValueError("--text-column is for --text.")
    config = read_config(arguments)
    named = NamedModel.of(arguments)
    named.refuse_quantizing_twice()
    writes = _is_language_model(named, arguments)
    named_original = _find_original(named, arguments)
    windows, is_cut = None, False
    if arguments.text:
        windows, is_cut = _read_windows(named, named_original, arguments)
    named.add_tokenizer(config)
    for each in dict.fromkeys([named, named_original]):
        check_weights(each, download=True)
    model = named.load(config, device_map=arguments.device)
    cache_results = _cache_entry(model)
    named_original.dtype = str(model.dtype).removeprefix("torch.")
    original = named_original.load(device_map=arguments.device)
    if windows is None:
        windows = _write_windows(original, arguments)
    elif host.takes_argument(original, "decoder_input_ids"):
        answered = tqdm(windows, desc="Writing answers")
        windows = [with_decoder_input(original, text_tokens(each)) for each in answered]

    quality, figures = (_compare_texts if writes else _compare_outputs)(original, model, windows)
    sides = [
        {"name": each.name, "nbytes": report(loaded).nbytes, **own}
        for each, loaded, own in zip(
            (named_original, named), (original, model), figures, strict=True
        )
    ]
    # One window with images is added, so that a tower is measured whenever the data reaches it.
    media = [each for each in windows[LAYER_WINDOWS:] if isinstance(each, InputsWindow)]
    errors = layer_errors(original, model, windows[:LAYER_WINDOWS] + media[:1])
    results = {
        "text": arguments.text,
        "text_is_cut": is_cut,
        **quality,
        "dtype": named_original.dtype,
        "backends": sorted({each.backend for each in report(model).entries if each.backend}),
        "original": sides[0],
        "quantized": sides[1],
        "layer_errors": errors,
        "unmeasured": unmeasured_parts(model, errors),
    }
    if cache_results:
        progress = tqdm([text_tokens(each) for each in windows], desc="Comparing caches")
        measured = compare_caches(model, cache_results["format"], progress)
        results["kv_cache"] = cache_results | asdict(measured)
    print(json.dumps(_finite(results), indent=2) if arguments.json else _table(results))
    if arguments.plot:
        plot.draw(results["layer_errors"], named.name, arguments.plot)


def _is_language_model(model: NamedModel, arguments: Namespace) -> bool:
    """Whether the model is a causal one. Any other must read only text."""
    meta = model.meta_model()
    if sampled_text.can_write(meta):
        return True
    if meta.main_input_name != "input_ids" or reads_media(meta):
        raise ValueError(
            f"eval needs a causal language model or a model that reads only text, and {model.name} "
            "is neither."
        )
    if not arguments.text:
        raise ValueError(f"{model.name} cannot write its own text, so give --text.")
    return False


def _compare_texts(original: Any, model: Any, windows: list[Window]) -> Results:
    quality = asdict(compare(original, model, tqdm(windows, desc="Comparing")))
    perplexities = quality.pop("original_perplexity"), quality.pop("perplexity")
    speeds = generating_speeds([original, model], text_tokens(windows[0]))
    pairs = zip(perplexities, speeds, strict=True)
    return quality, [{"perplexity": perplexity, **speed} for perplexity, speed in pairs]


def _compare_outputs(original: Any, model: Any, windows: list[Window]) -> Results:
    drift = measure_drift(original, model, tqdm(windows, desc="Comparing"))
    longest = max(windows, key=lambda window: len(text_tokens(window)))
    return asdict(drift), reading_speeds([original, model], longest)


def _cache_entry(model: Any) -> dict[str, Any]:
    """What the report says of the model's cache; nothing if that is float."""
    entry = report(model).kv_cache
    if entry and entry.reason:
        raise ValueError(f"The {entry.format} cache cannot serve this model, as {entry.reason}.")
    return {name: each for name, each in asdict(entry).items() if each} if entry else {}


def _find_original(model: NamedModel, arguments: Namespace) -> NamedModel:
    revision, subfolder = arguments.original_revision, arguments.original_subfolder
    if not model.is_quantized:
        if arguments.original or revision or subfolder:
            raise ValueError(f"{model.name} is float, so it is the original: leave out --original.")
        return model
    place = (arguments.original, None, None) if arguments.original else original_in_card(model.ref)
    if not place:
        raise ValueError(f"{model.name} does not name its float original. Give --original.")
    name, own_revision, own_subfolder = place
    ref = ModelRef(name, revision or own_revision, subfolder or own_subfolder)
    original = NamedModel(ref, arguments)
    original.require_float()
    return original


def _read_windows(
    model: NamedModel, original: NamedModel, arguments: Namespace
) -> tuple[list[Window], bool]:
    columns = arguments.text_column or ()
    reader = Reader(Path(arguments.text), columns, "--text-column", arguments.encoding, SPLITS)
    # A model that `save_pretrained` alone has written has no tokenizer, but its original has.
    origins = [origin for each in dict.fromkeys([model, original]) for origin in each.origins]
    tokenizers = Tokenizers(model.meta_model(), origins, "--text needs a tokenizer.")
    length = min(arguments.window, model.positions or arguments.window)
    if model.positions and not sampled_text.can_write(tokenizers.model):
        length = min(length, max(model.positions - 2, 1))  # RoBERTa's positions start at 2.
    return read_windows(reader, tokenizers, length, arguments.tokens)


def _write_windows(original: Any, arguments: Namespace) -> list[Window]:
    enough = sampled_text.LENGTH * math.ceil(arguments.tokens / sampled_text.LENGTH)
    with (
        tqdm(total=enough, desc="Writing text", unit="token") as progress,
        quick_products(original),
    ):
        sequences = sampled_text.write(original, enough, progress, SEED)
    windows: list[list[int]] = []
    left = arguments.tokens
    for sequence in sequences:
        windows += split_into_windows(sequence[:left].tolist(), arguments.window)
        left = max(left - len(sequence), 0)
    return [torch.tensor(window) for window in windows if len(window) > 1]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cache_table(cache: dict[str, Any]) -> list[str]:
    def pair(label: str, key: str, unit: float) -> str:
        return f"{label:18}{cache[f'float_{key}'] / unit:12.1f}{cache[key] / unit:12.1f}"

    return [
        f"The quantized model's cache, decoding {cache['tokens']} tokens in windows of up to "
        f"{cache['context']}:",
        f"{'':18}{'float':>12}{cache['format']:>12}",
        pair("a window (MiB)", "nbytes", 2**20),
        pair("a token (KiB)", "bytes_per_token", 2**10),
        f"{'added KL (nats a token)':30}{cache['kl']:12.4f}",
        f"{'top-1 agreement':30}{cache['top1_agreement']:12.1%}",
    ]


def _table(results: dict[str, Any]) -> str:
    def pair(label: str, key: str, digits: int, unit: float = 1) -> str:
        cells = (f"{results[side][key] / unit:12.{digits}f}" for side in ("original", "quantized"))
        return f"{label:18}{''.join(cells)}"

    def single(label: str, key: str, form: str) -> list[str]:
        return [] if results[key] is None else [f"{label:30}{results[key]:12{form}}"]

    def text_rows() -> list[str]:
        return [
            pair("perplexity", "perplexity", 3),
            *single("KL (nats a token)", "kl", ".4f"),
            *single("top-1 agreement", "top1_agreement", ".1%"),
            pair("prefill tokens/s", "prefill_tokens_per_second", 1),
            pair("decode tokens/s", "decode_tokens_per_second", 1),
        ]

    def drift_rows() -> list[str]:
        return [
            *single(f"drift of {results['output']}", "drift", ".2%"),
            *single("cosine similarity", "cosine_similarity", ".5f"),
            *single("top-1 agreement", "top1_agreement", ".1%"),
            pair("tokens/s", "prefill_tokens_per_second", 1),
        ]

    errors = results["layer_errors"]
    worst = sorted(errors, key=errors.get, reverse=True)[:3]
    lines = [
        f"Against {results['original']['name']}, in {results['dtype']}, "
        f"on {results['tokens']} tokens of {results['text'] or 'its own text'}.",
        "",
        f"{'':18}{'original':>12}{'quantized':>12}",
        pair("size (MiB)", "nbytes", 1, 2**20),
        *(text_rows() if "kl" in results else drift_rows()),
        f"{'backend':30}{', '.join(results['backends']) or 'none':>12}",
    ]
    if cache := results.get("kv_cache"):
        lines += ["", *_cache_table(cache)]
    if worst:
        lines += ["", "Largest errors in a layer's output:"]
        lines += [f"{errors[name]:7.1%}  {name}" for name in worst]
    if results["text_is_cut"]:
        lines += ["", "Only the start of the text is used. --tokens takes more of it."]
    if parts := results["unmeasured"]:
        lines += ["", f"Not measured, as the data does not reach them: {', '.join(parts)}."]
    return "\n".join(lines)
