"""One-line weight quantization for Transformers. Importing the package registers it."""

from hf_quant_kernels import BackendError

from . import ops
from .checkpoint.manifest import CheckpointError
from .config import HfQuantConfig
from .in_memory import quantize
from .interchange import convert, export
from .reporting import report

__all__ = [
    "BackendError",
    "CheckpointError",
    "HfQuantConfig",
    "convert",
    "export",
    "ops",
    "quantize",
    "report",
]
