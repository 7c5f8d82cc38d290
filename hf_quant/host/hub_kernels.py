"""Kernels from the Hub, which Transformers puts in place of some modules' `forward` on a GPU."""

import sys
from typing import Any

from torch import nn

# The repositories that Transformers takes by default, each with the kinds of module for which it
# only computes the module's own function more quickly.
_EQUIVALENT = {
    "kernels-community/liger-kernels": ("RMSNorm",),
    "kernels-community/activation": ("SiLU", "GeLU", "GeluTanh", "NewGELU", "QuickGELU"),
}


def is_equivalent_kernel(module: nn.Module, forward: Any) -> bool:
    """Whether `forward` is one of those kernels, bound to the module. This reads private names of
    the `kernels` package; without them, the answer is no."""
    repository = vars(module).get("_kernel_repo")
    kinds = _EQUIVALENT.get(getattr(repository, "_repo_id", ""), ())
    if getattr(module, "kernel_layer_name", None) not in kinds:
        return False
    loaded = getattr(sys.modules[type(repository).__module__], "_CACHED_LAYER", {})
    return repository in loaded and forward == loaded[repository].forward.__get__(module)
