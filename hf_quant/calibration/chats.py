"""Putting conversations through a model's chat template."""

import contextlib
import io
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jinja2
from transformers.image_utils import load_image

from ..data import Conversation
from ..data.items import Message
from .notes import warn
from .tokenizing import Tokenizers, reads_media

PROBE = "Which form does this template read?"
TIMEOUT = 30  # Seconds to wait for an image that a conversation gives by its address.


class Chats:
    """Turns conversations into one model's tokens or inputs."""

    def __init__(self, tokenizers: Tokenizers) -> None:
        self._tokenizers = tokenizers
        self._has_warned = False

    def needs_processor(self, conversation: Conversation) -> bool:
        """Whether the model reads this conversation's media. If so use `inputs`, and else `ids`."""
        return conversation.has_media and reads_media(self._tokenizers.model)

    def inputs(self, conversation: Conversation) -> dict[str, Any]:
        """The model's inputs, as a batch of one. An image's tokens cannot be cut into windows."""
        processor, tokenizer = self._tokenizers.processor, self._tokenizers.processor.tokenizer
        with _naming(conversation):
            messages = [
                message | {"content": [_with_image_loaded(part) for part in message["content"]]}
                for message in conversation.messages
            ]
            inputs = processor.apply_chat_template(
                messages,
                chat_template=None if processor.chat_template else tokenizer.chat_template,
                tools=conversation.tools,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        return dict(inputs)

    def ids(self, conversation: Conversation) -> tuple[list[int], list[int]]:
        """The special tokens that should start each window, and the rest of the conversation."""
        if conversation.has_media and not self._has_warned:
            self._has_warned = True
            name = type(self._tokenizers.model).__name__
            warn(
                f"{name} reads only text, so the conversations' images and other media are ignored."
            )
        as_strings = self._reads_strings
        messages = [_only_text(message, as_strings) for message in conversation.messages]
        with _naming(conversation):
            text = self._render(messages, conversation.tools)
        ids, start = self._tokenizers.ids(text), self._tokenizers.special_tokens[0]
        if ids[: len(start)] == start:
            return start, ids[len(start) :]
        # A VLM's template may leave the start token to its processor. Other templates write all.
        return (start if reads_media(self._tokenizers.model) else []), ids

    def _render(self, messages: list[Message], tools: Any = None) -> str:
        formatter = self._tokenizers.chat_formatter
        return formatter.apply_chat_template(messages, tools=tools, tokenize=False)

    @cached_property
    def _reads_strings(self) -> bool:
        """Whether the template reads a message's content as a string, as most do.

        A VLM's may read only a list of parts, and leave a string out without an error.
        """
        formatter = self._tokenizers.chat_formatter
        if not reads_media(self._tokenizers.model):
            return True
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            probe = [{"role": "user", "content": PROBE}]
            return PROBE in formatter.apply_chat_template(probe, tokenize=False)
        return False


def _only_text(message: Message, as_string: bool) -> Message:
    parts = [part for part in message["content"] if part["type"] == "text"]
    return message | {"content": "".join(part["text"] for part in parts) if as_string else parts}


def _with_image_loaded(part: dict[str, Any]) -> dict[str, Any]:
    image = part.get("image")
    if not isinstance(image, str | bytes):
        return part
    from PIL import Image  # Only models that read images need Pillow.

    try:
        opened = Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image
        return part | {"image": load_image(opened, TIMEOUT)}
    except Exception as error:  # Each release of the HTTP client has its own errors.
        name = f"{image!r:.200}" if isinstance(image, str) else "that is stored in it"
        raise ValueError(f"the image {name} cannot be found or read: {error!s:.200}") from error


@contextlib.contextmanager
def _naming(conversation: Conversation) -> Iterator[None]:
    try:
        yield
    except (jinja2.TemplateError, LookupError, OSError, TypeError, ValueError) as error:
        raise ValueError(
            f"{conversation.place} cannot go through the chat template: {error}"
        ) from error
