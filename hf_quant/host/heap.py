"""Giving freed memory back to the system."""

import ctypes
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Ask glibc to return the freed memory between live tensors, which it would otherwise keep."""
    if _TRIM:
        _TRIM(0)
