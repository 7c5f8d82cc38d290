"""Other libraries' methods, each as a function from a matrix to its quantized values."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

GROUP = 64
APART = ("auto-round==0.16.1", "hqq==0.2.8.post1", "sinq==0.2.0", "termcolor")


def install() -> None:
    """SINQ ships a sitecustomize.py that patches Transformers, and HQQ's set-up builds for CUDA.
    So they go, with AutoRound, in a folder that is put on the path only after Python has started.
    """
    folder = Path(sys.prefix) / "apart"
    if not (folder / "auto_round").exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run(
            [*command, folder, *APART], check=True, env=os.environ | {"DISABLE_CUDA": "1"}
        )
        (folder / "sitecustomize.py").unlink()
    sys.path.append(str(folder))


def nf4(matrix: Tensor, _: int) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(matrix, blocksize=GROUP, quant_type="nf4"))


def hqq(matrix: Tensor, bits: int) -> Tensor:
    from hqq.core.quantize import Quantizer

    return _through(Quantizer, matrix, nbits=bits, round_zero=bits == 4)


def sinq(matrix: Tensor, bits: int) -> Tensor:
    from sinq.quantizer import Quantizer

    return _through(Quantizer, matrix, layer_activations=None, nbits=bits, method="sinq")


def _through(quantizer: Any, matrix: Tensor, **options: Any) -> Tensor:
    codes, meta = quantizer.quantize(
        matrix, group_size=GROUP, axis=1, bitpack=False, device="cpu", **options
    )
    return quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32})


METHODS = {"NF4": nf4, "HQQ": hqq, "SINQ": sinq}
