"""The few kinds of item that all data is read into.

An item is a text, a `Completion`, a `Conversation`, or some of a model's inputs: a tensor, a tuple
of tensors, or a dict of them. Token ids are inputs too.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy
import torch
from torch import Tensor

HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")

Message = dict[str, Any]


@dataclass(frozen=True)
class Completion:
    """A prompt and its answer. They stay apart because an encoder-decoder reads them apart."""

    prompt: str
    answer: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # The content of each is a list of parts, each with a "type".
    tools: list[Any] | None
    place: str  # Where the user finds it, for an error's message.

    @property
    def parts(self) -> list[dict[str, Any]]:
        return [part for message in self.messages for part in message["content"]]

    @property
    def has_media(self) -> bool:
        return any(part["type"] != "text" for part in self.parts)


def is_text(item: Any) -> bool:
    """Whether an item needs a tokenizer."""
    return isinstance(item, str | Completion | Conversation)


def is_blank(value: Any) -> bool:
    """Whether a row or a cell is empty. pandas gives NaN for an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, list | tuple) and not value)


def count_characters(item: Any) -> int:
    if isinstance(item, Conversation):
        return sum(len(part["text"]) for part in item.parts if part["type"] == "text")
    if isinstance(item, Completion):
        return len(item.prompt) + len(item.answer)
    return len(item) if isinstance(item, str) else 0


def whole_characters(text: str) -> str:
    """Replace any half of a surrogate pair. JSON can hold one, but no tokenizer accepts it."""
    if not HALF_CHARACTER.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_list_of_ids(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(each, int | Integral) for each in value)
    )


def as_tensor(value: Any) -> Any:
    """A tensor, if `value` is an array or a list of numbers; else `value` itself."""
    if not (isinstance(value, list) or getattr(value, "ndim", None)):
        return value
    try:
        # An array is copied, because Arrow's are read-only.
        return torch.as_tensor(value.copy() if isinstance(value, numpy.ndarray) else value)
    except (RuntimeError, TypeError, ValueError):
        return value


def token_ids(item: Any) -> Tensor | None:
    """The integers of an item that may be a row or a batch of token ids."""
    ids = item.get("input_ids") if isinstance(item, Mapping) else item
    is_ids = isinstance(ids, Tensor) and ids.dim() in (1, 2) and not ids.is_floating_point()
    return ids if is_ids else None


def count_tokens(item: Any) -> int:
    """How many token ids an item holds, without its padding."""
    ids = token_ids(item)
    if ids is None:
        return 0
    mask = item.get("attention_mask") if isinstance(item, Mapping) else None
    is_mask = isinstance(mask, Tensor) and mask.shape == ids.shape
    return int(mask.count_nonzero()) if is_mask else ids.numel()  # type: ignore[union-attr]
