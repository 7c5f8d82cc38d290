"""`QuantizerBuilder`, through which code written for DeepSpeed obtains the operators."""

import warnings

import torch

from .quantizer import Quantizer


class QuantizerBuilder:
    """Stands in for DeepSpeed's op builder. Nothing is built: kernels compile on first use."""

    BUILD_VAR = "DS_BUILD_QUANTIZER"
    NAME = "quantizer"

    def __init__(self, name: str | None = None) -> None:
        self.name = self.NAME if name is None else name

    def absolute_name(self) -> str:
        """The module that DeepSpeed would build. It is only a name here."""
        return f"deepspeed.ops.quantizer.{self.NAME}_op"

    def sources(self) -> list[str]:
        return []

    def load(self, verbose: bool = True) -> type[Quantizer]:
        """The operators. With nothing to build, `verbose` has nothing to print."""
        return Quantizer

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether the operators run on this machine's accelerator, or on the CPU without one.

        This tries them on a few values. With `verbose`, a warning says why they failed.
        """
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        try:
            x = torch.ones(16, dtype=torch.float16, device=device)
            packed = Quantizer.quantize(x, 2, 4, Quantizer.Symmetric)
            total = Quantizer.quantized_reduction(*packed, 2, 1, 4, Quantizer.Symmetric, 2)
            Quantizer.dequantize(*total, 1, 4, Quantizer.Symmetric).cpu()
            Quantizer.ds_quantize_fp16(x, 2, 4).cpu()
        except (RuntimeError, TypeError) as error:  # TypeError: the device has no float64
            if verbose:
                warnings.warn(f"The quantizer cannot run on {device}: {error}", stacklevel=2)
            return False
        return True
