"""Giving freed memory back to the system."""

import ctypes
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """glibc keeps freed temporaries that lie between packed tensors until it is asked."""
    if _TRIM:
        _TRIM(0)
