"""Collecting as much of the user's `dataset` as calibration will read."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

MOST_BATCHES = 128
MOST_TEXTS, MOST_CHARACTERS = 100_000, 2_000_000


def take_items(dataset: Any) -> list[Any]:
    """Return the first texts or batches as a list.

    The config keeps this list and not the dataset, because an iterator can be read only once and
    may never end.
    """
    if isinstance(dataset, str | Mapping | Tensor):
        dataset = [dataset]
    if isinstance(dataset, bytes | os.PathLike) or not (
        isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    ):
        raise TypeError(f"dataset takes texts or batches, not {dataset!r:.80}.")
    with torch.random.fork_rng([]):  # iterating over a DataLoader draws a random seed
        return _first_items(dataset)


def _first_items(dataset: Any) -> list[Any]:
    items: list[Any] = []
    characters = batches = 0
    for index, item in enumerate(dataset):
        texts = _texts_in(item)
        if texts is None:
            items.append(item)
            batches += 1
        else:
            items.extend(text for text in texts if text.strip())
            characters += sum(map(len, texts))
        if batches >= MOST_BATCHES or characters >= MOST_CHARACTERS or index >= MOST_TEXTS:
            break
    if not items:
        raise ValueError("dataset is empty, or its texts are all blank.")
    if 0 < batches < len(items):
        raise TypeError("dataset mixes texts and batches. Give one kind.")
    return items


def _texts_in(item: Any) -> list[str] | None:
    """The texts in a string, in a row with a "text" column, or in a batch of either; else None."""
    if isinstance(item, Mapping) and "input_ids" not in item:
        item = item.get("text")
    if isinstance(item, str):
        return [item]
    if isinstance(item, list | tuple) and item and all(isinstance(each, str) for each in item):
        return list(item)
    return None
