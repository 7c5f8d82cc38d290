"""Fused generation: running a model's layers in a few calls, while it stays the same model.

docs/fusion.md describes the three tiers, and when each steps aside.
"""

from . import attention_lookup  # noqa: F401 (importing it registers its patch)
from .installing import install, remove
from .status import FusionEntry, fusion_entries

__all__ = ["FusionEntry", "fusion_entries", "install", "remove"]
