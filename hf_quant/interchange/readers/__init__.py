"""One reader for each checkpoint format of another tool."""

from typing import Any

from ..stored_model import Stored
from .auto_round import AutoRoundReader
from .awq import AwqReader
from .base import Reader, refuse
from .bitsandbytes import BitsAndBytesReader
from .compressed_tensors import CompressedReader
from .fp8 import Fp8Reader
from .gptq import GptqReader
from .modelopt import ModelOptReader, is_modelopt
from .mxfp4 import Mxfp4Reader
from .quark import QuarkReader

READERS: dict[str, type[Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "auto-round": AutoRoundReader,
    "compressed-tensors": CompressedReader,
    "fp8": Fp8Reader,
    "fbgemm_fp8": Fp8Reader,
    "mxfp8": Fp8Reader,
    "mxfp4": Mxfp4Reader,
    "modelopt": ModelOptReader,
    "quark": QuarkReader,
    "bitsandbytes": BitsAndBytesReader,
}
ALIASES = {
    **dict.fromkeys(("intel/auto-round", "auto_round"), "auto-round"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), "modelopt"),
}


def reader_for(stored: Stored) -> Reader:
    """The reader that the settings call for. No tensor is fetched."""
    settings = stored.quantization
    method = _method(settings)
    if method not in READERS:
        what = f"quant_method {method!r}"
        if method is None:
            is_mlx = "quantization" in stored.config and {"bits", "group_size"} <= settings.keys()
            what = "MLX's quantized weights" if is_mlx else "settings that have no quant_method"
        refuse(what, f"hf_quant reads {', '.join(READERS)}")
    return READERS[method](stored)


def _method(settings: dict[str, Any]) -> str | None:
    if method := settings.get("quant_method"):
        return ALIASES.get(str(method).lower(), str(method).lower())
    if is_modelopt(settings):
        return "modelopt"
    return "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else None
