"""How Transformers finds a model's attention function."""

from typing import Any

from .patches import require

ATTENTION_SETTING = "_attn_implementation"  # on a config

_FUNCTIONS = "transformers.modeling_utils:ALL_ATTENTION_FUNCTIONS"


def attention_tables() -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts of attention functions by name, in the order in which they are searched."""
    return require(f"{_FUNCTIONS}._local_mapping"), require(f"{_FUNCTIONS}._global_mapping")
