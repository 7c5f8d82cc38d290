"""Batches of a model's inputs, and making them from rows of tokens."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

BATCH_TOKENS = 2048
TOKEN_INPUTS = ("input_ids", "token_type_ids", "position_ids")  # one number for each token
DECODER_INPUTS = ("labels", "decoder_input_ids", "decoder_attention_mask")

# One sequence without padding: "input_ids", and any others of the inputs above, as 1-D tensors.
Row = dict[str, Tensor]


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def mask(self) -> Tensor | None:
        """[sequences, tokens]: which tokens are not padding."""
        mask = self.kwargs.get("attention_mask")
        return mask if isinstance(mask, Tensor) and mask.dim() == 2 else None


def batch_rows(rows: list[Row], tokens: int = BATCH_TOKENS) -> list[Batch]:
    """Put rows of similar length in one batch, padded on the right.

    Calibration could not tell a decoder's padding from its tokens, so rows share a batch only if
    their decoder's inputs are equally long.
    """
    alike: dict[Any, list[Row]] = defaultdict(list)
    for row in rows:
        shape = ((name, name in DECODER_INPUTS and len(each)) for name, each in row.items())
        alike[frozenset(shape)].append(row)
    batches: list[Batch] = []
    for group in alike.values():
        rest = sorted(group, key=lambda row: len(row["input_ids"]), reverse=True)
        while rest:
            count = max(1, tokens // max(map(len, rest[0].values())))
            some, rest = rest[:count], rest[count:]
            columns = {name: [row[name] for row in some] for name in some[0]}
            columns["attention_mask"] = [torch.ones_like(ids) for ids in columns["input_ids"]]
            padded = {name: pad_sequence(each, batch_first=True) for name, each in columns.items()}
            batches.append(Batch((), padded))
    return batches


def batch_sequences(sequences: list[Tensor], tokens: int = BATCH_TOKENS) -> list[Batch]:
    return batch_rows([{"input_ids": each} for each in sequences], tokens)
