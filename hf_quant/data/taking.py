"""Collecting as much of the user's `dataset` as calibration can read."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .items import Conversation, count_characters, count_tokens, is_text
from .reading import Reader

MOST_TOKENS = 1 << 17
# Each batch waits in a thread of its own while the model is calibrated.
MOST_BATCHES = 128
# Texts are not yet tokenized here. These limits leave more than MOST_TOKENS of any ordinary ones.
MOST_RECORDS, MOST_CHARACTERS = 100_000, 2_000_000


class Items(list[Any]):
    """The start of a data set.

    A config keeps this list and not the data set, because an iterator can be read only once and
    may never end.

    Attributes:
        is_cut: Whether the data set goes on.
        columns: Those that the user had named when it was read.
    """

    is_cut = False
    columns: tuple[str, ...] = ()


def is_enough(tokens: int, examples: int) -> bool:
    """Whether calibration stops after this many tokens, in this many rows or batches.

    A user who has prepared long rows or large batches gets at least MOST_BATCHES of them.
    """
    return tokens >= MOST_TOKENS and examples >= MOST_BATCHES


def take_items(dataset: Any, columns: tuple[str, ...] = (), **options: Any) -> Items:
    """The first items of any data. `options` are those of `Reader`."""
    is_taken = isinstance(dataset, Items)
    if is_taken and columns not in ((), dataset.columns):
        raise ValueError("dataset has been read already. Give it together with dataset_column.")
    with torch.random.fork_rng([]):  # Iterating over a DataLoader draws a random seed.
        reader = Reader(dataset, () if is_taken else columns, **options)
        items = _first_items(reader.by_record())
    if not items:
        problem = "holds no text" if reader.path else "is empty, or its texts are all blank"
        raise ValueError(f"{reader.name} {problem}.")
    if len(set(map(is_text, items))) > 1:
        raise TypeError(f"{reader.name} mixes texts and batches or token ids. Give one kind.")
    reader.warn_of_ignored_columns()
    if reader.path:
        items[:] = _joined(items)
    items.is_cut |= is_taken and dataset.is_cut
    items.columns = dataset.columns if is_taken else columns
    return items


def _first_items(records: Iterable[Iterable[Any]]) -> Items:
    items = Items()
    characters = tokens = batches = 0
    for index, record in enumerate(records):
        if index >= MOST_RECORDS:
            items.is_cut = True
            return items
        for item in record:
            is_full = characters >= MOST_CHARACTERS or batches >= MOST_BATCHES
            if is_full or is_enough(tokens, len(items)) or len(items) >= MOST_RECORDS:
                items.is_cut = True
                return items
            if isinstance(item, str) and len(item) > MOST_CHARACTERS:
                item, items.is_cut = item[:MOST_CHARACTERS], True
            items.append(item)
            characters += count_characters(item)
            tokens += (own_tokens := count_tokens(item))
            has_media = isinstance(item, Conversation) and item.has_media
            batches += has_media or not (own_tokens or is_text(item))
    return items


def _joined(items: list[Any]) -> Iterator[Any]:
    """Join a file's consecutive texts, as each line alone would make too short a window."""
    for is_plain, some in itertools.groupby(items, lambda item: isinstance(item, str)):
        if is_plain:
            yield "\n".join(some).replace("\r\n", "\n")
        else:
            yield from some
