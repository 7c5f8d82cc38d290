"""The settings that a user writes, and the record of them that a checkpoint's config keeps."""

from .settings import ARGUMENTS, LOAD_ONLY, QUANT_METHOD, HfQuantConfig, matches

__all__ = ["ARGUMENTS", "LOAD_ONLY", "QUANT_METHOD", "HfQuantConfig", "matches"]
