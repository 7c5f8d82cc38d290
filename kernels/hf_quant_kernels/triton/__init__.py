"""The Triton backend, for NVIDIA and AMD GPUs. Triton is imported on its first use."""

import functools
import importlib
from typing import Any

import torch

from ..implementation import Fault, Implementation, Kernel, Request
from .gradient_codec_variants import READ_GROUP_SETTINGS
from .tiles import card_of
from .variants import READ_SETTINGS, usual_settings

PACKED_OPS = (
    "linear",
    "head",
    "experts",
    "experts_block",
    "input_gradient",
    "embedding",
    "dequantize",
)
OPS = (
    *PACKED_OPS,
    "quant_gmm",
    "mx_quant_dequant",
    "mx_dequant",
    "fit_grids",
    "round_columns",
    "coded_attention",
    *READ_GROUP_SETTINGS,
)
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class TritonImplementation(Implementation):
    name = "triton"
    rank = 300
    operations = OPS

    def refusal(self, request: Request) -> str | None:
        reason = _unsupported(request) or why_unavailable(request.device, request.named)
        if reason is not None:
            return reason
        from . import guard, tuning

        return guard.fault(request, tuning.best_plan(request), usual_settings(request))

    def kernel(self, request: Request) -> Kernel:
        from . import guard, tuning

        variant = functools.partial(guard.guarded, request, tuning.best_plan(request))
        read_settings = READ_SETTINGS.get(request.op)
        if read_settings is None:
            return variant(None)
        cached = functools.cache(variant)
        return lambda *arguments: cached(read_settings(*arguments))(*arguments)

    def bind(self, request: Request, *example: Any) -> Kernel | None:
        from . import repeats, tuning

        return repeats.bind(request, tuning.best_plan(request), *example)


def _unsupported(request: Request) -> str | None:
    op, layout = request.op, request.layout
    if request.device.type != "cuda" and not (request.device.type == "cpu" and request.named):
        return "it needs an NVIDIA or AMD GPU"
    if request.dtype not in DTYPES and (op, request.dtype) != ("quant_gmm", torch.int8):
        return f"it has no {request.dtype} kernel"
    if op == "experts_block" and layout is not None and layout.format.activations:
        return "it has no fused experts block for quantized activations"
    return None


def why_unavailable(device: torch.device, named: bool = False) -> str | None:
    """Why no Triton kernel at all can run on the device, or None. This compiles no kernel."""
    on_gpu = device.type == "cuda"
    try:
        interpreted = importlib.import_module(".device.numbers", __name__).INTERPRETED
    except Exception as error:  # a broken install raises more than ImportError
        reason = f"Triton cannot be imported ({type(error).__name__}: {error})"
        return Fault(reason) if on_gpu else reason
    if not on_gpu:
        return None if interpreted else "it needs an NVIDIA or AMD GPU, or TRITON_INTERPRET=1"
    if not torch.cuda.is_available():
        return "this PyTorch sees no GPU"
    if interpreted and not named:
        return Fault("TRITON_INTERPRET=1 would run it on the CPU")
    card = card_of(device)
    if card.family != "amd" and int(card.architecture[3:]) < 75:
        return Fault(f"it needs sm_75 or later, not {card.architecture}")
    return _start_fault()


@functools.cache
def _start_fault() -> Fault | None:
    """Triton builds its bindings to the GPU's driver on first use, which slim containers cannot."""
    from . import launch

    try:
        launch.stream_reader()
    except Exception as error:  # Triton raises several kinds, as does the compiler's process
        return Fault(
            f"Triton cannot start ({type(error).__name__}: {error}). At run time it needs the "
            "GPU's driver, a C compiler and Python.h (on Debian, `apt install gcc python3-dev`)"
        )
    return None
