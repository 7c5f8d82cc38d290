"""How Transformers finds a model's attention function."""

from typing import Any

import torch

from .model_code import innermost_code, is_unpatched
from .patches import require

ATTENTION_SETTING = "_attn_implementation"  # on a config
KNOWN_ATTENTION = ("sdpa", "eager")  # the values of that setting that our attention can reproduce
ATTENTION_FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"  # in each model's file

_FUNCTIONS = f"transformers.modeling_utils:{ATTENTION_FUNCTIONS}"


def attention_interface() -> Any:
    return require(_FUNCTIONS)


def attention_tables() -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts of attention functions by name, in the order in which they are searched."""
    return require(f"{_FUNCTIONS}._local_mapping"), require(f"{_FUNCTIONS}._global_mapping")


def uses_attention_interface(module: torch.nn.Module) -> bool:
    """Whether the module looks up an attention function, and may do so to decode from a cache.

    The attention of a vision tower takes no cache, and has too many queries for our kernel.
    """
    code = innermost_code(type(module).forward)
    if code is None or ATTENTION_FUNCTIONS not in code.co_names:
        return False
    return any("cache" in name or "past" in name for name in code.co_varnames)


def is_sdpa_attention(function: Any) -> bool:
    """Whether this is the function that Transformers itself registers as "sdpa"."""
    own = require("transformers.integrations.sdpa_attention:sdpa_attention_forward")
    return function is own and is_unpatched(function)


def is_torch_sdpa_unpatched() -> bool:
    own = torch._C._nn.scaled_dot_product_attention
    return torch.nn.functional.scaled_dot_product_attention is own
