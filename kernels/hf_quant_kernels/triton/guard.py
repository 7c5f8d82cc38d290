"""Each kernel variant is compared with the reference on its first use on a GPU."""

import warnings
from collections.abc import Hashable
from typing import Any

import torch

from ..implementation import BackendError, Fault, Kernel, Request
from ..operations import OPERATIONS
from ..selfcheck import disagreement, map_tensors, tensors_in
from .operations import build
from .tiles import TilePlan
from .variants import Settings, small_arguments, variant_key

_verdicts: dict[Hashable, Fault | None] = {}


def needs_check(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def fault(request: Request, plan: TilePlan, settings: Settings) -> Fault | None:
    """What is wrong with this variant, if anything. The check waits for the GPU, which a CUDA
    graph capture forbids, so during one it is put off and the answer is None."""
    if not needs_check(request.device):
        return None
    key = variant_key(request, plan, settings)
    if key not in _verdicts and not is_capturing(request.device):
        kernel = build(request, plan, settings)

        def twice(*arguments: Any) -> Any:
            # The first call uses Triton's dispatch and the second goes around it. Where their
            # results differ, NaN makes the comparison fail. A kernel may write to its arguments.
            copies = map_tensors(torch.clone, arguments)
            pairs = zip(tensors_in(kernel(*copies)), tensors_in(kernel(*arguments)), strict=True)
            return [torch.where(first == second, second, torch.nan) for first, second in pairs]

        arguments = small_arguments(request, plan, settings)
        with torch.autocast(request.device.type, enabled=False):
            _verdicts[key] = disagreement(request, twice, arguments)
    return _verdicts.get(key)


def is_trusted(request: Request, plan: TilePlan, settings: Settings) -> bool:
    """Whether this variant has passed its check, or needs none."""
    key = variant_key(request, plan, settings)
    return not needs_check(request.device) or (key in _verdicts and _verdicts[key] is None)


def guarded(request: Request, plan: TilePlan, settings: Settings) -> Kernel:
    """The variant's kernel. If it is unchecked, its first call outside a capture checks it."""
    kernel, key = build(request, plan, settings), variant_key(request, plan, settings)
    if is_trusted(request, plan, settings):
        return kernel
    trusted: Kernel | None = None

    def run(*arguments: Any) -> Any:
        nonlocal trusted
        if trusted is None:
            reason = fault(request, plan, settings)
            if key not in _verdicts:
                return kernel(*arguments)
            trusted = kernel if reason is None else _replacement(request, reason)
        return trusted(*arguments)

    return run


def _replacement(request: Request, reason: Fault) -> Kernel:
    if request.named:
        raise BackendError(f"backend='triton' cannot run on {request.device}: {reason}.")
    message = f"hf_quant is using the slower 'torch' backend in place of 'triton': {reason}."
    warnings.warn(message, stacklevel=3)
    return OPERATIONS[request.op].reference
