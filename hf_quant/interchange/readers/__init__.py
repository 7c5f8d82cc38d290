"""One reader for each checkpoint format of another tool."""

from ..stored_model import Stored
from .awq import AwqReader
from .base import Reader, refuse
from .compressed_tensors import CompressedReader
from .gptq import GptqReader
from .quark import QuarkReader

READERS: dict[str, type[Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": CompressedReader,
    "quark": QuarkReader,
}


def reader_for(stored: Stored) -> Reader:
    """The reader that the settings call for. No tensor is fetched."""
    method = str(stored.quantization.get("quant_method")).lower()
    if method not in READERS:
        refuse(f"quant_method {method!r}", f"hf_quant reads {', '.join(READERS)}")
    return READERS[method](stored)
