"""PEFT on quantized models. It is activated once there is such a model and PEFT is imported.

PEFT has no registry for a quantizer, so this wraps the functions that `hf_quant.host.patches`
lists. Each wrapper changes nothing for a model that has no packed weight.
"""

import importlib.util

from packaging.version import Version

__all__ = ["activate"]

_OLDEST_PEFT = "0.22"


def activate() -> None:
    """Teach PEFT about packed weights, if it is installed.

    An entry point calls this. Call it yourself only if hf-quant runs without being installed.
    """
    if importlib.util.find_spec("peft") is None:
        return
    import peft

    if Version(peft.__version__).release < Version(_OLDEST_PEFT).release:
        raise ImportError(f"It needs peft {_OLDEST_PEFT} or later, and found {peft.__version__}.")
    from hf_quant.host.patches import PEFT_PATCHES

    from . import _base_weights, _layers, _merging, _parameters  # noqa: F401 (they register the wrappers)

    PEFT_PATCHES.apply()
