"""From the user's texts or batches to the arguments of the model's `forward`."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from .. import host
from ..config.dataset import MOST_BATCHES
from .tokenizing import tokenize, window_length

BATCH_TOKENS = 2048
FEWEST_TOKENS, FEWEST_DISTINCT_TOKENS = 256, 32
DECODER_TOKENS = 64


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def mask(self) -> Tensor | None:
        """[sequences, tokens]: which tokens are not padding."""
        mask = self.kwargs.get("attention_mask")
        return mask if isinstance(mask, Tensor) and mask.dim() == 2 else None


def read_dataset(model: nn.Module, dataset: list[Any], tokenizer: Any) -> list[Batch]:
    """Check the dataset and batch it. This reads no weight, so it can run before a load."""
    if isinstance(dataset[0], str):
        batches = batch_sequences(tokenize(model, dataset, tokenizer))
    else:
        batches = [_as_batch(index, item) for index, item in enumerate(dataset)]
    if isinstance(model, PreTrainedModel):
        batches = [_named(batch, model.main_input_name) for batch in batches]
    _require_enough_text(batches)
    return batches


def batch_sequences(sequences: list[Tensor], tokens: int = BATCH_TOKENS) -> list[Batch]:
    """Put sequences of similar length in one batch, padded on the right."""
    batches: list[Batch] = []
    rest = sorted(sequences, key=len, reverse=True)
    while rest and len(batches) < MOST_BATCHES:
        count = max(1, tokens // len(rest[0]))
        some, rest = rest[:count], rest[count:]
        mask = pad_sequence([torch.ones_like(each) for each in some], batch_first=True)
        ids = pad_sequence(some, batch_first=True)
        batches.append(Batch((), {"input_ids": ids, "attention_mask": mask}))
    return batches


def single_examples(batch: Batch) -> list[Batch]:
    """The batch, split into its examples if the first axis of each of its tensors counts them."""
    rows = range(_count_examples(batch))
    return [_select(batch, slice(row, row + 1)) for row in rows] or [batch]


def first_examples(batch: Batch, count: int) -> Batch:
    """The start of the batch, or all of it if it cannot be split."""
    return _select(batch, slice(count)) if _count_examples(batch) else batch


def _count_examples(batch: Batch) -> int:
    """The number of examples, or 0 if the batch cannot be split."""
    shapes = [each.shape for each in tree_leaves(tuple(batch)) if isinstance(each, Tensor)]
    mask = batch.mask
    if mask is None or any(shape[:1] != mask.shape[:1] for shape in shapes):
        return 0
    # Beside tokens, another tensor's first axis may count something else, as that of images does.
    has_tokens = "input_ids" in batch.kwargs or "inputs_embeds" in batch.kwargs
    if has_tokens and any(len(shape) > 2 and shape[:2] != mask.shape for shape in shapes):
        return 0
    return len(mask)


def _select(batch: Batch, rows: slice) -> Batch:
    return Batch(*tree_map_only(Tensor, operator.itemgetter(rows), tuple(batch)))


def model_inputs(model: Any, batch: Batch, all_logits: bool = False) -> Batch:
    """Copy a batch to the model's device, and add the other arguments that the model needs."""
    device, dtype = host.execution_device(model), getattr(model, "dtype", None)

    def place(tensor: Tensor) -> Tensor:
        wanted = dtype if tensor.is_floating_point() else None
        return tensor.detach().to(device, wanted, copy=True)  # the model may write to it

    args, kwargs = tree_map_only(Tensor, place, (batch.args, batch.kwargs))
    if isinstance(model, PreTrainedModel):
        if getattr(model.config, "is_encoder_decoder", False):
            _add_decoder_input(model, kwargs)
        kwargs.pop("labels", None)
        accepted = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
        # Turn off the outputs that each paused pass would otherwise keep for every layer.
        for name in ("use_cache", "output_router_logits", "output_hidden_states"):
            is_on = getattr(model.config.get_text_config(), name, False)
            if (name in accepted and (is_on or name == "use_cache")) or (takes_any and is_on):
                kwargs[name] = False
        if "logits_to_keep" in accepted and not all_logits:
            kwargs["logits_to_keep"] = 1
    return Batch(args, kwargs)


def run(model: nn.Module, batch: Batch) -> Any:
    try:
        return model(*batch.args, **batch.kwargs)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(f"{type(model).__name__} cannot run on dataset: {error}") from error


def _add_decoder_input(model: Any, kwargs: dict[str, Any]) -> None:
    if "decoder_input_ids" in kwargs or "decoder_inputs_embeds" in kwargs:
        return
    if "labels" in kwargs and hasattr(model, "prepare_decoder_input_ids_from_labels"):
        kwargs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(kwargs["labels"])
    elif model.can_generate():
        inputs = {name: value for name, value in kwargs.items() if name != "labels"}
        length = min(DECODER_TOKENS, window_length(model) // 2)
        kwargs["decoder_input_ids"] = model.generate(
            **inputs, min_new_tokens=length, max_new_tokens=length, num_beams=1, do_sample=False
        )
    elif "input_ids" in kwargs:
        kwargs["decoder_input_ids"] = kwargs["input_ids"]


def _as_batch(index: int, item: Any) -> Batch:
    if isinstance(item, Mapping):
        # A tokenizer gives lists, and one sequence has no batch axis.
        kwargs = {name: _as_tensor(value) for name, value in item.items()}
        if isinstance(ids := kwargs.get("input_ids"), Tensor) and ids.dim() == 1:
            kwargs = tree_map_only(Tensor, lambda tensor: tensor[None], kwargs)
        batch = Batch((), kwargs)
    else:
        batch = Batch(tuple(item) if isinstance(item, tuple | list) else (item,), {})
    tensors = [each for each in tree_leaves(tuple(batch)) if isinstance(each, Tensor)]
    if not any(tensor.numel() for tensor in tensors):
        raise TypeError(
            f"dataset[{index}] is neither a text nor a batch of the model's inputs (a dict of "
            f"tensors, a tensor, or a tuple of them): {item!r:.80}"
        )
    if not all(tensor.isfinite().all() for tensor in tensors if tensor.dim() != 4) or any(
        tensor.isnan().any() for tensor in tensors
    ):  # a 4-D attention mask may hold -inf
        raise ValueError(f"dataset[{index}] holds NaN or infinite values.")
    return batch


def _named(batch: Batch, main_input: str) -> Batch:
    is_lone = len(batch.args) == 1
    return _as_batch(0, {main_input: batch.args[0]}) if is_lone else batch


def _as_tensor(value: Any) -> Any:
    try:
        return torch.as_tensor(value) if isinstance(value, list) or value.ndim else value
    except (AttributeError, TypeError, ValueError):
        return value


def _require_enough_text(batches: list[Batch]) -> None:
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
        )
