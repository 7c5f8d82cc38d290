"""From the items of the user's data to examples that fit the model.

An example is a `Row`, which can be padded and share a batch with others, or a `Batch` of its own.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from ..data import Completion, Conversation, token_ids
from ..data.items import is_text
from .batches import DECODER_INPUTS, TOKEN_INPUTS, Batch, Row
from .chats import Chats
from .tokenizing import Tokenizers, text_setting, window_length
from .windows import split_into_windows

LONGEST_ROW = 8192  # The user has chosen the length of a row of ids, so up to this it stays whole.
INDEX_DTYPES = (torch.int32, torch.int64)


class Examples:
    """Makes the examples of one data set.

    Attributes:
        ignored: The names of the columns that were dropped, since the model has no such input.
    """

    def __init__(self, model: nn.Module, tokenizers: Tokenizers, splits_batches: bool) -> None:
        """With `splits_batches`, a batch of token ids becomes rows, to be batched again."""
        self._model, self._tokenizers, self._chats = model, tokenizers, Chats(tokenizers)
        self._splits_batches, self._window = splits_batches, window_length(model)
        positions = text_setting(model, "max_position_embeddings") or 0
        self._longest_row = min(positions, LONGEST_ROW) if positions > 0 else LONGEST_ROW
        self._is_transformer = isinstance(model, PreTrainedModel)
        self._main_input = getattr(model, "main_input_name", "input_ids")
        self._has_decoder = isinstance(model, PreTrainedModel) and model.config.is_encoder_decoder
        self._parameters = inspect.signature(model.forward).parameters
        self.ignored: dict[Any, None] = {}

    def of(self, index: int, item: Any) -> Iterator[Row | Batch]:
        if is_text(item):
            return self._of_text(item)
        if isinstance(item, Mapping):
            return self._of_inputs(index, item)
        args = tuple(item) if isinstance(item, tuple | list) else (item,)
        if self._is_transformer and len(args) == 1 and isinstance(args[0], Tensor):
            return self._of_inputs(index, {self._main_input: args[0]})
        return iter([_checked(index, Batch(args, {}), item)])

    def _of_text(self, item: Any) -> Iterator[Row | Batch]:
        if self._main_input != "input_ids":
            raise ValueError(
                f"{type(self._model).__name__} reads {self._main_input}, not text. Give dataset as "
                "batches from its processor."
            )
        if isinstance(item, Conversation) and self._chats.needs_processor(item):
            yield Batch((), self._chats.inputs(item))
        elif isinstance(item, Conversation):
            start, ids = self._chats.ids(item)
            yield from map(self._row, split_into_windows(ids, self._window, start))
        elif isinstance(item, Completion) and self._has_decoder:
            yield from self._of_pair(item)
        else:
            text = item.prompt + item.answer if isinstance(item, Completion) else item
            yield from map(self._row, self._tokenizers.windows(text, self._window))

    def _of_pair(self, item: Completion) -> Iterator[Row]:
        """The encoder reads the prompt, and the decoder the answer. Where one of them fills more
        windows, the other's are repeated."""
        prompts, answers = (
            list(self._tokenizers.windows(text, self._window))
            for text in (item.prompt, item.answer)
        )
        for index in range(max(len(prompts), len(answers)) if prompts and answers else 0):
            labels = torch.tensor(answers[index % len(answers)])
            yield self._row(prompts[index % len(prompts)]) | {"labels": labels}

    def _row(self, ids: list[int]) -> Row:
        size = text_setting(self._model, "vocab_size")
        if size and max(ids) >= size:
            raise ValueError(f"The tokenizer is not the model's: it gives ids past {size - 1}.")
        return {"input_ids": torch.tensor(ids)}

    def _of_inputs(self, index: int, item: Mapping[Any, Any]) -> Iterator[Row | Batch]:
        ids = token_ids(item)
        is_row = ids is not None and ids.dim() == 1
        inputs = {name: value for name, value in item.items() if self._takes(name, value, is_row)}
        self.ignored |= dict.fromkeys(name for name in item if name not in inputs)
        if is_row:
            inputs = tree_map_only(Tensor, lambda tensor: tensor[None], inputs)
        is_split = is_row or self._splits_batches or not self._can_run_whole(ids)
        rows = self._rows_in(inputs) if is_split else None
        if rows is None:
            yield _checked(index, Batch((), inputs), item)
        for row in rows or ():
            require_known_ids(self._model, row["input_ids"], f"dataset[{index}]")
            yield from self._windows_of(row)

    def _can_run_whole(self, ids: Tensor | None) -> bool:
        """False for ids that are too long, such as a whole text in one row, or are 16 bits wide."""
        return ids is None or (ids.shape[-1] <= self._longest_row and ids.dtype in INDEX_DTYPES)

    def _takes(self, name: Any, value: Any, is_row: bool) -> bool:
        """Whether a column is passed to the model.

        Most models accept any keyword and ignore it. A row has the data set's other columns, which
        are dropped. A batch was made for the model, so its tensors and settings are passed on.
        """
        if name in self._parameters or name in ("input_ids", "attention_mask"):
            return True
        if self._is_transformer and (is_row or name == "labels"):
            return name == "labels"  # Those are dropped later, if the model has no decoder.
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        is_words = any(isinstance(each, str) for each in tree_leaves(value))
        return takes_any and not (is_words and self._is_transformer)

    def _rows_in(self, batch: dict[str, Any]) -> list[Row] | None:
        """The rows of a batch without their padding, or None unless it holds only tokens."""
        ids = token_ids(batch)
        if ids is None or not (self._is_transformer or "attention_mask" in self._parameters):
            return None
        inputs = {name: value for name, value in batch.items() if value is not None}
        mask = inputs.pop("attention_mask", torch.ones_like(ids))
        if self._is_transformer and not self._has_decoder:
            inputs.pop("labels", None)

        def fits(name: str, value: Any) -> bool:
            if not isinstance(value, Tensor):
                return False
            if name in DECODER_INPUTS:
                return self._has_decoder and value.dim() == 2 and len(value) == len(ids)
            return name in TOKEN_INPUTS and value.shape == ids.shape

        if not (fits("input_ids", mask) and all(fits(*each) for each in inputs.items())):
            return None
        return [
            {
                name: (value[row][real.bool()] if name in TOKEN_INPUTS else value[row]).long().cpu()
                for name, value in inputs.items()
            }
            for row, real in enumerate(mask)
        ]

    def _windows_of(self, row: Row) -> Iterator[Row]:
        length = len(row["input_ids"])
        if length <= self._longest_row:
            yield from [row] if length else []
            return
        for first in range(0, length, self._window):
            window = slice(first, first + self._window)
            yield {
                name: value[window] if name in TOKEN_INPUTS else value
                for name, value in row.items()
                if name != "position_ids"  # Each window starts at the first position.
            }


def require_known_ids(model: nn.Module, ids: Tensor, place: str) -> None:
    size = text_setting(model, "vocab_size")
    unknown = ids[(ids < 0) | (ids >= size)] if size else ids[ids < 0]
    if len(unknown):
        raise ValueError(
            f"{type(model).__name__} cannot run on {place}: it has no token {int(unknown[0])}. "
            "Were these ids made by another model's tokenizer?"
        )


def _checked(index: int, batch: Batch, item: Any) -> Batch:
    tensors = [each for each in tree_leaves(tuple(batch)) if isinstance(each, Tensor)]
    if not any(tensor.numel() for tensor in tensors):
        raise TypeError(
            f"dataset[{index}] is neither a text, a conversation, token ids nor a batch of the "
            f"model's inputs (a dict of tensors, a tensor, or a tuple of them): {item!r:.80}"
        )
    # A 4-D attention mask may hold -inf.
    if not all(tensor.isfinite().all() for tensor in tensors if tensor.dim() != 4) or any(
        tensor.isnan().any() for tensor in tensors
    ):
        raise ValueError(f"dataset[{index}] holds NaN or infinite values.")
    return batch
