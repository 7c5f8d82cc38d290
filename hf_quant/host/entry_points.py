"""Adapting other libraries to quantized models, as late as that can be done."""

import functools
import warnings
from importlib.metadata import EntryPoint, entry_points

from hf_quant_startup.imports import when_imported

from .patches import MODEL_PATCHES

# The plugin must not import its integrations. Each has an entry point, named after its library.
GROUP = "hf_quant.integrations"


@functools.cache
def activate_integrations() -> None:
    """Patch Transformers now, and each other library once the program has imported it.

    This is called when the first quantized model of a process appears.
    """
    MODEL_PATCHES.apply()
    for entry in entry_points(group=GROUP):
        when_imported(entry.name, functools.partial(_activate, entry))


def _activate(entry: EntryPoint) -> None:
    try:
        entry.load()()
    except Exception as error:  # The program may use this library only on float models.
        warnings.warn(
            f"hf_quant: the {entry.name} integration is off, so do not use {entry.name} on a "
            f"quantized model. {type(error).__name__}: {error}",
            stacklevel=2,
        )
