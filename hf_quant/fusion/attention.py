"""Tier 1: our attention for the few queries of a decoding step, in any model.

The model's config keeps naming "sdpa" or "eager", because other code reads that name to decide
which masks to make. So the lookup of those two is wrapped, and the wrapper acts only for attention
modules that carry `MARK`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels.blocks import FEW_ROWS, Scoring
from hf_quant_kernels.ops import few_rows

from .. import host
from .preparing import may_fuse

MARK = "hf_quant_attention"  # on an attention module; its value is the model's `backend=`

Function = Callable[..., Any]

# Each model has its own eager attention. These families' are known, with what each adds.
EAGER_KINDS = {"llama": None, "gemma2": "softcap", "gpt_oss": "sinks"}
# Arguments that neither those functions nor "sdpa" let change the result.
IGNORED_ARGUMENTS = frozenset(
    {
        *("sliding_window", "position_ids", "cache_position", "use_cache", "return_dict"),
        *("logits_to_keep", "labels", "num_items_in_batch", "token_type_ids"),
        *("scaling", "softcap", "s_aux", "is_causal"),
    }
)


def uses_attention_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


@functools.cache
def kind_of(name: str, function: Function) -> str | None:
    """ "sdpa", or a key of EAGER_KINDS; None for a function whose result we cannot be sure of."""
    if name == "sdpa":
        return "sdpa" if host.is_unpatched(function) else None
    known = (
        kind for kind in EAGER_KINDS if host.is_copy_of(function, f"{kind}:eager_attention_forward")
    )
    return next(known, None)


@host.ATTENTION_PATCHES.wraps("AttentionInterface.get_interface")
def _get_interface(original: Function, self: Any, name: str, *args: Any, **kwargs: Any) -> Function:
    function = original(self, name, *args, **kwargs)
    if torch.compiler.is_compiling() or name not in ("sdpa", "eager"):
        return function

    def attend(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if MARK in getattr(module, "__dict__", ()) and (kind := kind_of(name, function)):
            out = _try_few_queries(kind, module, *args, **kwargs)
            if out is not None:
                return out, None
        return function(module, *args, **kwargs)

    return attend


def _try_few_queries(kind: str, module: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if len(args) == 3 and "attention_mask" in kwargs:
        args = (*args, kwargs.pop("attention_mask"))
    if len(args) != 4 or args[0].dim() != 4:
        return None
    query, keys, values, mask = args
    tokens = query.shape[2]
    if tokens > FEW_ROWS or not may_fuse(query):
        return None
    unknown = (kwargs[name] for name in kwargs.keys() - IGNORED_ARGUMENTS)
    if not all(
        value is None or (isinstance(value, int | float) and not value) for value in unknown
    ):
        return None  # such as dropout, or a position bias
    scale, soft_cap = kwargs.get("scaling"), kwargs.get("softcap")
    is_causal, sinks = False, None
    if kind == "sdpa":
        if soft_cap is not None:
            return None  # one release of Transformers ignores it, and another raises
        is_causal = kwargs.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        is_causal = bool(is_causal) and mask is None and tokens > 1
        if is_causal:  # PyTorch aligns the causal mask with the first key
            keys, values = keys[:, :, :tokens], values[:, :, :tokens]
    elif host.has_hooks(module) or (mask is not None and not mask.is_floating_point()):
        return None  # a hook may want the attention weights, which only eager attention returns
    else:
        soft_cap = soft_cap if EAGER_KINDS[kind] == "softcap" else None
        sinks = module.sinks if EAGER_KINDS[kind] == "sinks" else None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if not isinstance(scale, int | float):
        return None
    scoring = Scoring(scale, soft_cap, sinks)
    return few_rows.attention(query, keys, values, mask, is_causal, scoring, vars(module)[MARK])
