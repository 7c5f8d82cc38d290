"""Warning the user of weights that did not get what the settings asked for."""

import warnings
from collections.abc import Sequence


def some(names: Sequence[str]) -> str:
    """The first name, and how many follow it."""
    return names[0] + (f" and {len(names) - 1} more weights" if len(names) > 1 else "")


def warn(note: str) -> None:
    warnings.warn(f"hf_quant: {note}", stacklevel=2)
