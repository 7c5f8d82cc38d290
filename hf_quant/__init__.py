"""One-line weight quantization for Transformers. Importing the package registers it."""

from hf_quant_kernels import BackendError

from . import ops
from .any_module import load, save
from .config import HfQuantConfig
from .config.manifest import CheckpointError
from .in_memory import quantize
from .interchange import convert, export
from .kv_cache import QuantizedCache
from .moved import alias_moved_modules
from .reporting import report

__all__ = [
    "BackendError",
    "CheckpointError",
    "HfQuantConfig",
    "QuantizedCache",
    "convert",
    "export",
    "load",
    "ops",
    "quantize",
    "report",
    "save",
]

alias_moved_modules()
