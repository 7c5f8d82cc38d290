"""How far a quantized model is from its original.

A window is a 1-D tensor of tokens. Each is run alone, and every token but its first is predicted.
A conversation with images, or an encoder-decoder's input, is an `InputsWindow`. Only its text is
predicted.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hf_quant import host
from hf_quant.nn.sites import packed_sites

from .wide_products import quick_products

ROWS_AT_ONCE = 64  # A window's log-probabilities are large, and the sums make several copies.


@dataclass(frozen=True)
class Comparison:
    tokens: int  # How many were predicted.
    kl: float  # KL(original || model) over the whole vocabulary, in nats a token.
    top1_agreement: float  # The share of predictions in which both rank the same token first.
    perplexity: float
    original_perplexity: float


@dataclass(frozen=True)
class InputsWindow:
    inputs: dict[str, Any]  # Those of a conversation with images, or of an encoder-decoder.
    is_text: Tensor  # For each token, whether it is not the placeholder of an image.


Window = Tensor | InputsWindow


def text_tokens(window: Window) -> Tensor:
    return window if isinstance(window, Tensor) else window.inputs["input_ids"][0, window.is_text]


def _predicted(window: Window) -> tuple[Tensor, Tensor | slice]:
    """The tokens that are predicted, and which of all but the last position predict them."""
    if isinstance(window, Tensor):
        return window[1:].cpu(), slice(None)
    return window.inputs["input_ids"][0, 1:][window.is_text[1:]], window.is_text[1:]


@torch.no_grad()
def run_window(model: Any, window: Window) -> Any:
    def place(tensor: Tensor) -> Tensor:
        dtype = model.dtype if tensor.is_floating_point() else None
        return tensor.to(host.execution_device(model), dtype)

    inputs = {"input_ids": window[None]} if isinstance(window, Tensor) else window.inputs
    options = {"use_cache": False} if model.can_generate() else {}
    return model(**tree_map_only(Tensor, place, inputs), **options, return_dict=True)


def log_probabilities(model: nn.Module, window: Window) -> Tensor:
    """Float32 [predicted tokens, vocabulary], on the CPU."""
    logits = run_window(model, window).logits[0, :-1][_predicted(window)[1]]
    return logits.log_softmax(-1, dtype=torch.float32).cpu()


def _expected(original: nn.Module, window: Window) -> Tensor:
    with quick_products(original):
        return log_probabilities(original, window)


def compare(
    original: nn.Module | Iterable[Tensor], model: nn.Module, windows: Iterable[Window]
) -> Comparison:
    """`original` is a model, or its `log_probabilities` for each window, which can be reused."""
    pairs: Iterator[tuple[Window, Tensor]] = (
        ((window, _expected(original, window)) for window in windows)
        if isinstance(original, nn.Module)
        else zip(windows, original, strict=True)
    )
    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for window, expected in pairs:
        actual = log_probabilities(model, window)
        if actual.shape != expected.shape:
            raise ValueError(
                f"The original's predictions have shape {tuple(expected.shape)} and the model's "
                f"{tuple(actual.shape)}, so they are not of one model and one text."
            )
        targets = _predicted(window)[0][:, None]
        pieces = (each.split(ROWS_AT_ONCE) for each in (expected, actual, targets))
        for piece in zip(*pieces, strict=True):
            sums += per_token(*piece).sum(1, dtype=torch.float64)
        count += len(actual)
    if not count:
        raise ValueError("The text is too short: it needs at least two tokens.")
    kl, agreement, *losses = sums / count
    return Comparison(count, float(kl), float(agreement), *(float(loss.exp()) for loss in losses))


def per_token(expected: Tensor, actual: Tensor, targets: Tensor) -> Tensor:
    """Four rows: the KL, whether the first choices agree, and the losses of both sides."""
    # Some models rule tokens out with a logit of minus infinity.
    terms = (expected.exp() * (expected - actual)).masked_fill_(expected == -math.inf, 0)
    agrees = expected.argmax(-1) == actual.argmax(-1)
    losses = (-each.gather(-1, targets)[:, 0] for each in (actual, expected))
    return torch.stack([terms.sum(-1), agrees.float(), *losses])


def layer_errors(
    original: nn.Module, model: nn.Module, windows: Iterable[Window]
) -> dict[str, float]:
    """The relative error of each quantized module's output, in the order in which they run.

    Each is given the original's input, so the error is its own and not that of earlier layers.
    A module that the windows never call is left out.
    """
    errors: dict[str, float] = defaultdict(float)
    sizes: dict[str, float] = defaultdict(float)

    def record(name: str, _: nn.Module, args: Any, kwargs: Any, expected: Any) -> None:
        module = model.get_submodule(name)
        args, kwargs = send_to_device((args, kwargs), host.execution_device(module))
        expected, actual = _first(expected), _first(module(*args, **kwargs))
        errors[name] += float((actual.to(expected) - expected).square().sum())
        sizes[name] += float(expected.square().sum())

    with contextlib.ExitStack() as hooks, quick_products(original):
        for name in _quantized_modules(model):
            hook, module = partial(record, name), original.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        for window in windows:
            run_window(original, window)
    return {name: math.sqrt(errors[name] / size) for name, size in sizes.items() if size}


def unmeasured_parts(model: nn.Module, measured: Collection[str]) -> list[str]:
    """The largest parts, such as a vision tower, in which no quantized module was `measured`."""

    def ancestors(name: str) -> list[str]:
        return list(itertools.accumulate(name.split("."), "{}.{}".format))

    reached = {each for name in measured for each in ancestors(name)}
    parts = {
        next(each for each in ancestors(name) if each not in reached)
        for name in _quantized_modules(model) - reached
    }
    # An expert that is a module of its own may get no token in a few windows, and is no tower.
    return sorted(part for part in parts if "expert" not in part)


def _quantized_modules(model: nn.Module) -> set[str]:
    # Where the parent runs the weights, as in DBRX, only its calls match the original's.
    sites = packed_sites(model)
    return {site.name.rsplit(".", 2 if site.kind.parent_class else 1)[0] for site in sites}


def _first(output: Any) -> Tensor:
    return (output if isinstance(output, Tensor) else output[0]).float()
