"""From the user's `dataset` to the batches that calibration runs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .. import host
from ..data import count_tokens
from ..data.columns import listed
from ..data.taking import MOST_BATCHES, is_enough
from .batches import Batch, Row, batch_rows
from .examples import Examples
from .notes import warn
from .tokenizing import Tokenizers

FEWEST_TOKENS, FEWEST_DISTINCT_TOKENS = 256, 32
LONGEST_NAME = 100  # A lone text that is no longer than this may be a mistaken name.
SHARED_OPTIONS = ("cache_dir", "local_files_only", "proxies", "token")


def read_dataset(model: nn.Module, dataset: list[Any], tokenizer: Any) -> list[Batch]:
    """Check the dataset and batch it. This reads no weight, so it can run before a load."""
    examples = Examples(model, _tokenizers(model, tokenizer), len(dataset) > MOST_BATCHES)
    rows: list[Row] = []
    batches: list[Batch] = []
    tokens, is_cut = 0, getattr(dataset, "is_cut", False)
    for example in (each for pair in enumerate(dataset) for each in examples.of(*pair)):
        is_batch = isinstance(example, Batch)
        if is_enough(tokens, len(rows) + len(batches)) or len(batches) >= MOST_BATCHES:
            is_cut = True
            break
        (batches if is_batch else rows).append(example)  # type: ignore[arg-type]
        tokens += count_tokens(example.kwargs if isinstance(example, Batch) else example)
    read = f"{tokens:,} tokens" if tokens else f"{len(batches)} batches"
    batches += batch_rows(rows)
    _require_enough_text(batches, dataset)
    if examples.ignored:
        name, columns = type(model).__name__, listed(examples.ignored)
        warn(f"dataset has columns that are no inputs of {name}, and are ignored: {columns}.")
    if is_cut:
        warn(f"calibration reads only the first {read} of dataset. Shuffle it if it is in order.")
    return batches


def _tokenizers(model: nn.Module, tokenizer: Any) -> Tokenizers:
    advice = "The texts in dataset need a tokenizer; pass tokenizer=."
    if callable(tokenizer):
        return Tokenizers(model, [], advice, given=tokenizer)
    origin = host.origin_of(model)
    if tokenizer:
        # Another repository has its own revisions and folders, but the same cache and token.
        options = origin.options if origin else {}
        shared = {name: options[name] for name in SHARED_OPTIONS if name in options}
        origin = host.Origin(tokenizer, shared)
    return Tokenizers(model, origin.and_its_top() if origin else [], advice)


def _require_enough_text(batches: list[Batch], dataset: list[Any]) -> None:
    texts = [batch for batch in batches if isinstance(batch.kwargs.get("input_ids"), Tensor)]
    is_text = all(
        tensor.dim() <= 2 and not tensor.is_floating_point()
        for batch in batches
        for tensor in tree_leaves(tuple(batch))
        if isinstance(tensor, Tensor)
    )
    if len(texts) < len(batches) or not is_text:
        return
    tokens = [torch.zeros(0, dtype=torch.int64)]
    for batch in texts:
        ids, mask = batch.kwargs["input_ids"], batch.mask
        tokens.append((ids.flatten() if mask is None else ids[mask.bool()]).cpu())
    count, distinct = len(torch.cat(tokens)), len(torch.cat(tokens).unique())
    if count < FEWEST_TOKENS or distinct < FEWEST_DISTINCT_TOKENS:
        raise ValueError(
            f"dataset has {count} tokens, {distinct} of them distinct. Calibration needs at least "
            f"{FEWEST_TOKENS} and {FEWEST_DISTINCT_TOKENS}, and does best with 16,000 or more."
            + _hint_for_a_name(dataset)
        )


def _hint_for_a_name(dataset: list[Any]) -> str:
    text = dataset[0]
    if len(dataset) > 1 or not isinstance(text, str) or len(text) > LONGEST_NAME or " " in text:
        return ""
    return (
        f" No file is called {text!r}, so it was read as a text. For a data set on the Hub, pass "
        "what datasets.load_dataset returns."
    )
