"""`resize_token_embeddings` on a packed embedding or head.

The weight becomes float, since new rows are there to be written and trained.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..host.patches import MODEL_PATCHES
from .module import PackedModule
from .restore import dequantize_with_partners, refresh_marks, warn_of_growth, with_partners
from .sites import find_sites


@MODEL_PATCHES.wraps("PreTrainedModel._get_resized_embeddings")
def _resize_embedding(
    original: Callable[..., nn.Module],
    model: nn.Module,
    old_embeddings: nn.Module,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> nn.Module:
    _make_float_for(model, old_embeddings, new_num_tokens, pad_to_multiple_of)
    return original(model, old_embeddings, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


@MODEL_PATCHES.wraps("PreTrainedModel._get_resized_lm_head")
def _resize_head(
    original: Callable[..., nn.Module],
    model: nn.Module,
    old_lm_head: nn.Module,
    new_num_tokens: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> nn.Module:
    _make_float_for(model, old_lm_head, new_num_tokens)
    return original(model, old_lm_head, new_num_tokens, *args, **kwargs)


def _make_float_for(
    model: nn.Module, module: nn.Module, tokens: int | None, multiple: int | None = None
) -> None:
    """Make the weight float if its size will change. Scripts often resize to the same size."""
    if not isinstance(module, PackedModule):
        return
    rows = module.slots["weight"].layout.rows
    tokens = rows if tokens is None else tokens
    if tokens + -tokens % (multiple or 1) == rows:
        return
    sites = with_partners(model, [s for s in find_sites(model).values() if s.module is module])
    # The weight is trainable if the model's other float ones are, as in a float model.
    floats = (each for each in model.parameters() if each.is_floating_point())
    dequantize_with_partners(model, sites, all(each.requires_grad for each in floats))
    refresh_marks(model)
    advice = "To pack them again, call hf_quant.quantize(model, config) once they are trained."
    warn_of_growth("resizing the vocabulary", sites, advice)
