"""How far the outputs of a quantized encoder or encoder-decoder drift from its original's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_quant import host

from .evaluation import InputsWindow, Window, run_window, text_tokens

ANSWER_TOKENS = 32


@dataclass(frozen=True)
class Drift:
    tokens: int  # How many were read.
    output: str  # The name of the output that is compared, such as "last_hidden_state".
    drift: float  # The norm of the output's error, over the norm of the original's output.
    cosine_similarity: float | None  # The mean over the output's vectors, unless they are scores.
    top1_agreement: float | None  # For logits of several classes.


def with_decoder_input(original: Any, tokens: Tensor) -> InputsWindow:
    """Both decoders read the original's greedy answer, or the text itself if it has no head."""
    ids = answer = tokens[None].to(host.execution_device(original))
    if original.can_generate():
        options = {"do_sample": False, "num_beams": 1, "max_new_tokens": ANSWER_TOKENS}
        # The last token is only predicted, and never read.
        answer = original.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, :-1]
    inputs = {"input_ids": ids.cpu(), "decoder_input_ids": answer.cpu()}
    return InputsWindow(inputs, torch.ones_like(tokens, dtype=torch.bool))


def measure_drift(original: Any, model: Any, windows: Iterable[Window]) -> Drift:
    sums, tokens, vectors = torch.zeros(4, dtype=torch.float64), 0, 0
    for window in windows:
        (name, expected), (_, actual) = (first_output(each, window) for each in (original, model))
        if actual.shape != expected.shape:
            raise ValueError(
                f"The original's {name} has shape {tuple(expected.shape)} and the model's "
                f"{tuple(actual.shape)}, so they are not of one model."
            )
        terms = (
            (actual - expected).square(),
            expected.square(),
            torch.cosine_similarity(actual, expected, dim=-1),
            actual.argmax(-1) == expected.argmax(-1),
        )
        sums += torch.stack([each.sum(dtype=torch.float64) for each in terms])
        tokens, vectors = tokens + len(text_tokens(window)), vectors + len(expected)
    error, size, cosines, agreements = sums.tolist()
    is_vector = expected.shape[-1] > 1  # A reranker gives one score.
    return Drift(
        tokens,
        name,
        math.sqrt(error / size) if size else math.nan,
        cosines / vectors if is_vector else None,
        agreements / vectors if is_vector and "logits" in name else None,
    )


def first_output(model: Any, window: Window) -> tuple[str, Tensor]:
    """Without labels, a model's first output is its main one. It is given as rows of vectors."""
    name, output = next(iter(run_window(model, window).items()))
    return name, output.reshape(-1, output.shape[-1]).float().cpu()
