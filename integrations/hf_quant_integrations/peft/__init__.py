"""PEFT on quantized models. Quantizing or loading a model activates it, so nothing need import it.

PEFT has no registry for a quantizer, so this wraps a few of its methods. Each wrapper changes
nothing for a model that has no packed weight.
"""

import functools
import importlib.util

from packaging.version import Version

__all__ = ["activate"]

_OLDEST_PEFT = "0.22"


@functools.cache
def activate() -> None:
    """Teach PEFT about packed weights, if it is installed.

    An entry point calls this. Call it yourself only if hf-quant runs without being installed.
    """
    if importlib.util.find_spec("peft") is None:
        return
    import peft

    if Version(peft.__version__).release < Version(_OLDEST_PEFT).release:
        raise ImportError(f"It needs peft {_OLDEST_PEFT} or later, and found {peft.__version__}.")
    from . import _layers, _merging, _parameters

    for part in (_parameters, _merging, _layers):
        part.install()
