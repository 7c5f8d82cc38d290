"""From the data of `eval --text` to the windows on which two models are compared."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant.calibration.chats import Chats
from hf_quant.calibration.examples import require_known_ids
from hf_quant.calibration.sampled_text import can_write
from hf_quant.calibration.tokenizing import Tokenizers
from hf_quant.calibration.windows import split_into_windows
from hf_quant.data import Completion, Conversation, Reader, token_ids

from .evaluation import InputsWindow, Window

SPARE_TOKENS = 64  # A text is tokenized this far past what is needed, as a cut may split a word.


class Passage(NamedTuple):
    start: list[int]  # These special tokens start each of its windows.
    ids: list[int]
    end: Sequence[int] = ()


def read_windows(
    reader: Reader, tokenizers: Tokenizers, length: int, tokens: int
) -> tuple[list[Window], bool]:
    """The data's first `tokens`, in windows of up to `length`, and whether it goes on.

    For a language model, plain texts are joined by line ends. Any other row starts a window.
    """
    windows: list[Window] = []
    left, is_cut = tokens, False
    for passage in _passages(reader, tokenizers, tokens):
        if is_cut := left <= 0:
            break
        if isinstance(passage, InputsWindow):
            windows.append(passage)
            left -= int(passage.is_text.sum())
            continue
        ids = passage.ids
        require_known_ids(tokenizers.model, torch.tensor(ids[:left]), reader.name)
        windows += _cut(passage, length, left)
        left -= len(ids)
        if is_cut := left < 0:
            break
    if not windows:
        raise ValueError(f"{reader.name} is too short: it needs at least two tokens.")
    reader.warn_of_ignored_columns()
    return windows, is_cut


def cut_windows(tokenizer: Any, texts: Iterable[str], length: int, tokens: int) -> list[Tensor]:
    """The first `tokens` of the texts, joined by line ends, in windows of up to `length`."""
    return _cut(_joined(tokenizer, texts, tokens), length, tokens)


def _cut(passage: Passage, length: int, tokens: int) -> list[Tensor]:
    if length <= len(passage.start) + len(passage.end):
        raise ValueError(f"A window of {length} has no room beside the special tokens.")
    windows = split_into_windows(passage.ids[:tokens], length, passage.start, passage.end)
    return [torch.tensor(window) for window in windows if len(window) > 1]


def _passages(
    reader: Reader, tokenizers: Tokenizers, tokens: int
) -> Iterator[Passage | InputsWindow]:
    chats = Chats(tokenizers)
    writes = can_write(tokenizers.model)
    for joins, items in itertools.groupby(reader, lambda item: writes and isinstance(item, str)):
        if joins:
            yield _joined(tokenizers.tokenizer, items, tokens)
            continue
        for item in items:
            if isinstance(item, str | Completion):
                text = item if isinstance(item, str) else item.prompt + item.answer
                passage = _joined(tokenizers.tokenizer, [text], tokens)
                if not writes:  # An encoder expects its special tokens on both sides.
                    start, end = tokenizers.special_tokens
                    passage = Passage(start, passage.ids, end)
                yield passage
            elif not isinstance(item, Conversation):
                yield from (Passage([], ids) for ids in _rows_of_ids(item, reader))
            elif chats.needs_processor(item):
                yield _media_window(chats.inputs(item), tokenizers.model.config)
            else:
                yield Passage(*chats.ids(item))


def _joined(tokenizer: Any, texts: Iterable[str], tokens: int) -> Passage:
    """More than `tokens` of the texts, if they have more. A file may be far longer than is needed,
    so only its start is read and tokenized."""
    first = tokenizer.bos_token_id
    # A model whose tokenizer adds a start token may predict nonsense without one.
    start = [first] if tokenizer("a").input_ids[:1] == [first] else []
    unread, pieces, size, characters = iter(texts), [], -1, 8 * tokens
    while True:
        while size <= characters and (piece := next(unread, None)) is not None:
            pieces.append(piece.replace("\r\n", "\n"))
            size += 1 + len(pieces[-1])
        text = "\n".join(pieces)[:characters]
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if size <= characters or len(ids) > tokens + SPARE_TOKENS:
            return Passage(start, ids)
        characters *= 2


def _rows_of_ids(item: Any, reader: Reader) -> Iterator[list[int]]:
    ids = token_ids(item)
    if ids is None:
        raise ValueError(f"{reader.name} holds no text, conversation or token ids: {item!r:.80}")
    inputs = item if isinstance(item, Mapping) else {}
    reader.ignore(name for name in inputs if name not in ("input_ids", "attention_mask"))
    mask = inputs.get("attention_mask")
    if not (isinstance(mask, Tensor) and mask.shape == ids.shape):
        mask = torch.ones_like(ids)
    for row, real in zip(torch.atleast_2d(ids), torch.atleast_2d(mask), strict=True):
        yield row[real.bool()].tolist()


def _media_window(inputs: dict[str, Any], config: Any) -> InputsWindow:
    kinds = ("image", "video", "audio")
    marks = (getattr(config, f"{kind}_token_id", None) for kind in kinds)
    known = torch.tensor([each for each in marks if each is not None], dtype=torch.int64)
    return InputsWindow(inputs, ~torch.isin(inputs["input_ids"][0], known))
