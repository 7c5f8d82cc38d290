"""A forward pass on a batch: splitting it, completing its arguments, and running the model."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from .. import host
from .batches import Batch
from .tokenizing import window_length

DECODER_TOKENS = 64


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
