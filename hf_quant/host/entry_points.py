"""Activating the installed integrations, which the plugin must not import."""

import functools
import warnings
from importlib.metadata import entry_points

GROUP = "hf_quant.integrations"


@functools.cache
def activate_integrations() -> None:
    """Called when the first quantized model of a process appears."""
    for entry in entry_points(group=GROUP):
        try:
            entry.load()()
        except Exception as error:  # a library that the user may never call must not stop a load
            warnings.warn(
                f"hf_quant: the {entry.name} integration is off, so do not use {entry.name} on a "
                f"quantized model. {type(error).__name__}: {error}",
                stacklevel=2,
            )
