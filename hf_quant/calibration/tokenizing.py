"""Finding a model's tokenizer and processor, and turning texts into its tokens."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from ..data import Conversation
from ..data.items import is_text
from ..host import Origin
from .windows import split_into_windows

WINDOW = 512
LOADING_ERRORS = (OSError, ValueError, TypeError, KeyError, ImportError)


def text_setting(model: nn.Module, name: str) -> Any:
    config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
    return getattr(config, name, None)


def window_length(model: nn.Module) -> int:
    positions = text_setting(model, "max_position_embeddings")
    # RoBERTa's positions start at 2.
    return min(WINDOW, positions - 2) if positions and positions > 4 else WINDOW


def reads_media(model: nn.Module) -> bool:
    """Whether the model takes images, video or sound beside its text."""
    kinds = getattr(model, "input_modalities", "text")
    is_declared = {kinds} != {"text"} if isinstance(kinds, str) else set(kinds) != {"text"}
    return is_declared or "pixel_values" in inspect.signature(model.forward).parameters


class Tokenizers:
    """A model's tokenizer and processor. Each is loaded when it is first needed."""

    def __init__(
        self, model: nn.Module, origins: Sequence[Origin], advice: str, given: Any = None
    ) -> None:
        """They come from the first of `origins` that has them, unless the user has `given` one.

        `advice` starts the error that says that there is none.
        """
        self.model, self._origins, self._advice, self._given = model, origins, advice, given

    @cached_property
    def tokenizer(self) -> Any:
        if self._given is not None:
            return getattr(self._given, "tokenizer", self._given)  # A processor holds a tokenizer.
        return self._load(load_tokenizer, self._advice)

    @cached_property
    def processor(self) -> Any:
        """The processor, which only conversations with images need."""
        advice = "Conversations with images need the model's processor, given as its tokenizer."
        found = self._load(_load_processor, advice) if self._given is None else self._given
        if not hasattr(found, "tokenizer"):
            raise ValueError(f"{advice} There is only a {type(found).__name__}.")
        return found

    @cached_property
    def chat_formatter(self) -> Any:
        """The tokenizer, or the processor if only that has the chat template."""
        if getattr(self.tokenizer, "chat_template", None):
            return self.tokenizer
        may_have_processor = hasattr(self._given, "tokenizer") or (
            self._given is None and reads_media(self.model)
        )
        if may_have_processor and self.processor.chat_template:
            return self.processor
        raise ValueError(
            "The data holds conversations, and the tokenizer has no chat template. Give a "
            "tokenizer that has one, or plain texts."
        )

    def needed_by(self, items: Sequence[Any]) -> Any:
        """The one object that can tokenize all these items, or None if none needs it."""
        chats = [each for each in items if isinstance(each, Conversation)]
        if reads_media(self.model) and any(each.has_media for each in chats):
            return self.processor
        if chats:
            return self.chat_formatter
        return self.tokenizer if any(map(is_text, items)) else None

    def _load(self, load: Callable[..., Any], advice: str) -> Any:
        errors = []
        for name, options in self._origins:
            try:
                return load(name, **options)
            except ValueError as error:
                errors.append(error)
        if not errors:
            raise ValueError(f"{advice} The model does not say where it came from.")
        raise ValueError(f"{advice} {errors[0]}") from errors[0]

    @cached_property
    def special_tokens(self) -> tuple[list[int], list[int]]:
        """Those that the tokenizer puts before a text, and those after it."""
        bare, whole = (
            self.tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True)
        )
        start = whole.index(bare[0]) if bare else 0
        return whole[:start], whole[start + len(bare) :]

    def ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def windows(self, text: str, length: int) -> Iterator[list[int]]:
        """Cut a text into windows, and put the tokenizer's special tokens around each."""
        return split_into_windows(self.ids(text), length, *self.special_tokens)


def load_tokenizer(source: Any, **options: Any) -> Any:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(source, **options)
    except LOADING_ERRORS as error:
        raise ValueError(f"{source} has no tokenizer that loads: {error}") from error
    # Without its files, a tokenizer may load with only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"{source} has no tokenizer.")
    return tokenizer


def _load_processor(source: Any, **options: Any) -> Any:
    from transformers import AutoProcessor  # This import is slow, and few loads need it.

    try:
        return AutoProcessor.from_pretrained(source, **options)
    except LOADING_ERRORS as error:
        raise ValueError(f"{source} has no processor that loads: {error}") from error
