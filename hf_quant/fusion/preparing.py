"""Preparing a fused module once, and again whenever anything that it was built from changes."""

import contextvars
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hf_quant_kernels.choose import size_class
from hf_quant_kernels.ops.block_checks import NotFusable
from hf_quant_kernels.ops.tracing import is_inference
from hf_quant_kernels.selfcheck import map_tensors

from .. import host
from .classes import FusedModule
from .reading import ModuleReader

Block = TypeVar("Block")
Prepared = TypeVar("Prepared")

# The comparison below runs a module's own code, of which no part may then be fused.
_is_comparing = contextvars.ContextVar("is_comparing", default=False)
_agreed: set[Hashable] = set()


class _Known(NamedTuple):
    """An entry of a module's memo."""

    children: dict[str, Any]
    reader: ModuleReader
    block: Any  # or the reason why the module cannot be described
    by_input: dict[Hashable, Any]

    def holds_for(self, module: FusedModule) -> bool:
        # A shallow copy of the module shares its memo, and may have been given other children.
        return self.children is host.submodule_table(module) and self.reader.is_unchanged()


def may_fuse(x: Tensor) -> bool:
    """Whether nothing about this call could see or change the inside of a fused module."""
    return (
        not torch.is_grad_enabled()
        and is_inference(x)
        and x.numel() > 0
        and not host.is_watched()
        and not _is_comparing.get()
    )


def prepared(
    module: FusedModule,
    x: Tensor,
    describe: Callable[[ModuleReader], Block],
    prepare: Callable[[Block, str], Prepared],
    variant: Hashable = None,
) -> Prepared | str:
    """What `prepare(block, backend)` gives for inputs like `x`, or the reason why it cannot fuse.

    A refusal is remembered too, until something that was read on the way to it changes.
    """
    known = module.fusion_memo.get(variant)
    if known is None or not known.holds_for(module):
        _forget_outdated(module)
        reader = ModuleReader()
        known = _Known(host.submodule_table(module), reader, _or_reason(describe, reader), {})
        module.fusion_memo[variant] = known
    _, reader, block, by_input = known
    if isinstance(block, str):
        return block
    width = x.shape[-1]
    key = x.dtype, x.device, width, size_class(x.numel() // width)
    if key not in by_input:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph is being captured, which cannot wait for a first-use comparison"
        by_input[key] = _or_reason(prepare, block, reader.backend)
    return by_input[key]


def reader_of(module: FusedModule, variant: Hashable) -> ModuleReader | None:
    """What the module's last preparation was read through."""
    known = module.fusion_memo.get(variant)
    return known and known.reader


def _forget_outdated(outer: FusedModule) -> None:
    """Drop each outdated memo entry within `outer`.

    A block inside fused layers is never called, and so would keep replaced weights for good.
    """
    for module in outer.modules():
        if isinstance(module, FusedModule):
            for variant, known in module.fusion_memo.copy().items():
                if not known.holds_for(module):
                    module.fusion_memo.pop(variant, None)
                    module.fusion_memo.for_tracing.rehearsal = None


def _or_reason(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except NotFusable as reason:
        return str(reason)


def require_agreement(
    module_class: type,
    block: Any,
    like: Tensor,
    both_results: Callable[[Callable[..., Tensor]], tuple[Tensor, Tensor]],
    warns: bool = True,
) -> None:
    """Compare a fused block with its module's own code, once for each class, shape and dtype.

    This guards against a Transformers release that has changed the module. `both_results(noise)`
    gives the fused and the ordinary result, and `noise(*shape)` gives it seeded input.
    """
    key = module_class, like.dtype, like.device, map_tensors(lambda _: None, block)
    if key in _agreed:
        return
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(like)

    token = _is_comparing.set(True)
    try:
        with torch.no_grad():
            fused, ordinary = (each.flatten(0, -2).float() for each in both_results(noise))
    except (NotFusable, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as fault:
        raise NotFusable(f"its own code raised {type(fault).__name__} on a test input") from None
    finally:
        _is_comparing.reset(token)
    if not ordinary.isfinite().all() or not ordinary.any():
        return  # weights that overflow, or that are zero, show nothing either way
    # A row of padding may be zero on both paths.
    sizes = ordinary.norm(dim=-1).clamp_min(torch.finfo(torch.float32).tiny)
    # The median leaves out a token that rounding has sent to another expert.
    error = float(((fused - ordinary).norm(dim=-1) / sizes).median())
    if not error <= (0.02 if like.dtype is torch.float32 else 0.1):
        reason = f"the fused {module_class.__name__} differs from its own code by {error:.2g}"
        if warns:
            warnings.warn(f"hf_quant is using the slower, unfused path: {reason}.", stacklevel=2)
        raise NotFusable(reason)
    _agreed.add(key)
