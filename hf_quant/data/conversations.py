"""Bringing the layouts of chat data sets into the one that chat templates read.

Those are Transformers' and OpenAI's `role` and `content`, and ShareGPT's `from` and `value`. Images
are in the messages, or in a column of their own, as TRL and LLaVA keep them.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .items import Conversation, Message, whole_characters

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
CONTENT_KEYS = ("content", "value", "tool_calls", "function_call")
TEXT_KINDS = ("text", "input_text", "output_text")  # The last two are OpenAI's.
IMAGE_MARK = "<image>"  # LLaVA's data sets write this in the text, where an image belongs.
IMAGE_KEYS = ("image", "url", "path", "base64", "image_url")


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_message, value))


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= value.keys())


def is_lone_conversation(data: Any) -> bool:
    """Whether a whole list is one conversation, and not rows that say who wrote each text."""
    return is_conversation(data) and not all(each.keys().isdisjoint(CONTENT_KEYS) for each in data)


def make_conversation(
    messages: list[Any], images: list[Any], tools: Any, place: str, folder: Path | None
) -> Conversation:
    """`images` fill the places that the messages leave for them. `folder` holds the data's file."""
    tidy = [_message(each, place, has_marks=bool(images)) for each in messages]
    conversation = Conversation(tidy, _without_nulls(tools) or None, place)
    _place_images(conversation, images)
    for part in conversation.parts:
        if part["type"] == "image":
            part["image"] = _locate(part["image"], folder)
    return conversation


def _without_nulls(value: Any) -> Any:
    """A copy without the keys whose value is None.

    Arrow gives each message the keys of all the others, and templates test whether a key is there.
    """
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [_without_nulls(each) for each in value]
    return whole_characters(value) if isinstance(value, str) else value


def _message(given: Mapping[str, Any], place: str, has_marks: bool) -> Message:
    message = _without_nulls(given)
    if "role" not in message and isinstance(message.get("from"), str):
        speaker = message.pop("from")
        message |= {"role": SHAREGPT_ROLES.get(speaker, speaker)}
        message |= {"content": message.pop("value", [])}
    if not isinstance(message.get("role"), str) or given.keys().isdisjoint(CONTENT_KEYS):
        raise ValueError(f"{place} has a message without a role or a content: {given!r:.80}")
    content = message.get("content", [])  # A message that calls a tool may have none.
    if isinstance(content, str):
        content = _split_at_marks(content) if has_marks else [content]
    parts = content if isinstance(content, list) else [content]
    return message | {"content": [_part(each, place) for each in parts]}


def _split_at_marks(text: str) -> list[Any]:
    first, *rest = text.split(IMAGE_MARK)
    pieces = [first, *(each for piece in rest for each in ({"type": "image"}, piece))]
    return [each for each in pieces if each]


def _part(part: Any, place: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("image", "image_url"):
        image = next((part[key] for key in IMAGE_KEYS if key in part), None)
        is_openai = isinstance(image, dict) and "url" in image
        return {"type": "image", "image": image["url"] if is_openai else image}  # type: ignore[index]
    if not isinstance(kind, str) or (kind in TEXT_KINDS and not isinstance(part.get("text"), str)):
        raise ValueError(
            f"{place} has a message whose content is neither a text nor a list of parts such as "
            f'{{"type": "text", "text": ...}}: {part!r:.80}'
        )
    return part | {"type": "text"} if kind in TEXT_KINDS else part


def _place_images(conversation: Conversation, images: list[Any]) -> None:
    own = [part for part in conversation.parts if part["type"] == "image"]
    empty = [part for part in own if part["image"] is None]
    if images and not own:
        # With no place marked, they go before the user's first words, as TRL puts them.
        messages = conversation.messages
        first = next((each for each in messages if each["role"] == "user"), messages[0])
        empty = [{"type": "image"} for _ in images]
        first["content"][:0] = empty
    if len(empty) != len(images):
        raise ValueError(
            f"{conversation.place} leaves room for {len(empty)} images in its messages, and has "
            f'{len(images)} in a column "images" or "image".'
        )
    for part, image in zip(empty, images, strict=True):
        part["image"] = image


def _locate(image: Any, folder: Path | None) -> Any:
    """An image object, a file's bytes, or a string that says where the image is."""
    if isinstance(image, Mapping):  # This is how `datasets` stores one.
        image = image.get("bytes") or image.get("path")
    if isinstance(image, os.PathLike):
        image = os.fspath(image)
    if folder and isinstance(image, str) and os.path.isfile(folder / image):
        return str(folder / image)
    return image
