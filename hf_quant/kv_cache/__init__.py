"""The quantized cache of keys and values. docs/kv-cache.md describes it.

`fusion/` holds the attention that reads it.
"""

from .cache import QuantizedCache
from .generating import require_generating_model
from .status import CacheEntry, cache_entry

__all__ = [
    "CacheEntry",
    "QuantizedCache",
    "cache_entry",
    "require_generating_model",
]
