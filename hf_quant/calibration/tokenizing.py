"""From the user's texts to sequences that fit the model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel

from .windows import split_into_windows

WINDOW = 512
MOST_TOKENS = 1 << 17


def _text_setting(model: nn.Module, name: str) -> Any:
    config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
    return getattr(config, name, None)


def window_length(model: nn.Module) -> int:
    positions = _text_setting(model, "max_position_embeddings")
    # RoBERTa's positions start at 2.
    return min(WINDOW, positions - 2) if positions and positions > 4 else WINDOW


def tokenize(model: nn.Module, texts: list[str], tokenizer: Any) -> list[Tensor]:
    if getattr(model, "main_input_name", "input_ids") != "input_ids":
        raise ValueError(
            f"{type(model).__name__} reads {model.main_input_name}, not text. Give dataset as "
            "batches from its processor."
        )
    tokenizer = _find_tokenizer(model, tokenizer)
    sequences, total = [], 0
    for window in _windows(texts, tokenizer, window_length(model)):
        sequences.append(torch.tensor(window))
        total += len(window)
        if total >= MOST_TOKENS:
            break
    size = _text_setting(model, "vocab_size")
    if size and any(each.max() >= size for each in sequences):
        raise ValueError(f"The tokenizer is not the model's: it gives ids past {size - 1}.")
    return sequences


def _windows(texts: list[str], tokenizer: Any, length: int) -> Iterator[list[int]]:
    """Cut each text into windows, and put the tokenizer's special tokens around each window."""
    bare, whole = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = whole.index(bare[0]) if bare else 0
    before, after = whole[:start], whole[start + len(bare) :]
    for text in texts:
        # Tokenizers refuse a lone surrogate, such as half an emoji in JSON, so it becomes U+FFFD.
        valid = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        ids = tokenizer(valid, add_special_tokens=False, verbose=False)["input_ids"]
        yield from split_into_windows(ids, length, before, after)


def _find_tokenizer(model: nn.Module, tokenizer: Any) -> Any:
    if callable(tokenizer):
        return getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds a tokenizer
    advice = "The texts in dataset need a tokenizer; pass tokenizer=."
    source = tokenizer or getattr(model, "name_or_path", None)
    if not source:
        raise ValueError(f"{advice} The model does not say where it came from.")
    try:
        return load_tokenizer(source)
    except ValueError as error:
        raise ValueError(f"{advice} {error}") from error


def load_tokenizer(source: Any, **options: Any) -> Any:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(source, **options)
    except (OSError, ValueError, TypeError, KeyError, ImportError) as error:
        raise ValueError(f"{source} has no tokenizer that loads: {error}") from error
    # Without its files, a tokenizer may load with only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"{source} has no tokenizer.")
    return tokenizer
