"""Putting our attention in the place of "sdpa" and "eager".

The model's config keeps naming one of those, because other code reads that name to decide which
masks to make. So their lookup is wrapped. The wrapper acts only for a quantized cache, and for
attention modules that carry `MARK`.
"""

from typing import Any

import torch
from torch import nn

from .. import host
from ..kv_cache.handles import CacheHandle
from .attention import MARK, Function, attend_to_floats, kind_of
from .coded_attention import attend_to_codes


@host.ATTENTION_PATCHES.wraps("AttentionInterface.get_interface")
def _get_interface(
    original: Function, self: Any, attn_implementation: str, *args: Any, **kwargs: Any
) -> Function:
    function = original(self, attn_implementation, *args, **kwargs)
    if torch.compiler.is_compiling() or attn_implementation not in host.KNOWN_ATTENTION:
        return function

    def attend(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if isinstance(args[1] if len(args) > 1 else kwargs.get("key"), CacheHandle):
            return attend_to_codes(attn_implementation, function, module, args, kwargs), None
        is_marked = MARK in getattr(module, "__dict__", ())
        if is_marked and not module.training and (kind := kind_of(attn_implementation, function)):
            out = attend_to_floats(kind, function, module, args, kwargs)
            if out is not None:
                return out, None
        return function(module, *args, **kwargs)

    return attend
