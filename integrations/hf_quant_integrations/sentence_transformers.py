"""sentence-transformers on quantized models. It is activated as the PEFT integration is."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from hf_quant.host.patches import SENTENCE_PATCHES
from hf_quant.nn.counting import with_a_float_first

__all__ = ["activate"]


def activate() -> None:
    """An entry point calls this. Call it yourself only if hf-quant runs without being installed."""
    find = importlib.util.find_spec
    # Earlier releases have no such package, and are left as they are.
    if find("sentence_transformers") and find("sentence_transformers.base"):
        SENTENCE_PATCHES.apply()


@SENTENCE_PATCHES.wraps("BaseModel.parameters")
@SENTENCE_PATCHES.wraps("Module.parameters")
def _parameters(
    original: Callable[..., Iterator[nn.Parameter]], module: nn.Module, *args: Any, **kwargs: Any
) -> Iterator[nn.Parameter]:
    return with_a_float_first(original(module, *args, **kwargs))
