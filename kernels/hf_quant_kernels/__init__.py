"""hf_quant's kernels. They need torch, and triton on a GPU, and know nothing of Transformers.

The public names are those that another package needs to add a backend.
"""

from .choose import register_implementation
from .formats import Format, Layout, PackedWeight
from .implementation import BackendError, Implementation, Request

__all__ = [
    "BackendError",
    "Format",
    "Implementation",
    "Layout",
    "PackedWeight",
    "Request",
    "register_implementation",
]
