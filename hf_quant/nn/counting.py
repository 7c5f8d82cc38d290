"""Counting and ordering parameters for code that assumes that they are all float weights."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from ..host.patches import MODEL_PATCHES
from .module import PackedModule


@MODEL_PATCHES.wraps("PreTrainedModel.num_parameters")
def _num_parameters(
    original: Callable[..., int],
    model: nn.Module,
    only_trainable: bool = False,
    exclude_embeddings: bool = False,
) -> int:
    count = original(model, only_trainable, exclude_embeddings)
    return count if only_trainable else count + uncounted_weights(model, exclude_embeddings)


@MODEL_PATCHES.replaces("PreTrainedModel.dtype")
def _dtype(original: property) -> property:
    def dtype(model: nn.Module) -> torch.dtype:
        # OLMo's norms have no weights, so a packed embedding and head leave it no float parameter.
        if not any(each.is_floating_point() for each in model.parameters()):
            for module in model.modules():
                for slot in module.slots.values() if isinstance(module, PackedModule) else ():
                    return slot.dtype
        found: torch.dtype = original.__get__(model)
        return found

    return property(dtype, doc=original.__doc__)


def uncounted_weights(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """What to add to the number of a model's parameters' elements, to get its float model's."""
    difference, seen = 0, set()
    for module in model.modules():
        for slot in module.slots.values() if isinstance(module, PackedModule) else ():
            parts = [getattr(module, name, None) for name in slot.names]
            if id(parts[0]) in seen:  # A tied weight counts once.
                continue
            seen.add(id(parts[0]))
            difference -= sum(part.numel() for part in parts if part is not None)
            if not (exclude_embeddings and isinstance(module, nn.Embedding)):
                difference += math.prod(slot.shape)
    return difference


def with_a_float_first(parameters: Iterable[nn.Parameter]) -> Iterator[nn.Parameter]:
    """The same parameters, for a library that takes the first one's dtype for the model's.

    A packed embedding puts integers there. Only those change places, so the order of the trainable
    parameters, on which an optimizer's saved state depends, stays as it is.
    """
    rest, passed = iter(parameters), []
    for parameter in rest:
        if parameter.is_floating_point():
            yield parameter
            break
        passed.append(parameter)
    yield from passed
    yield from rest
