"""Tier 1: a float output head that multiplies a few rows at the speed of memory.

The head stays a plain `nn.Linear`, because much code replaces, ties or quantizes it by its exact
class. A hook marks its input, and PyTorch then hands the product to that input's class.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_quant_kernels.blocks import FEW_ROWS
from hf_quant_kernels.ops import few_rows

from .. import host
from .preparing import may_fuse


class _HeadInput(Tensor):
    plain: Tensor
    backend: str

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and not kwargs and isinstance(args[0], cls):
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            out = few_rows.float_linear(x.plain, weight, bias, x.backend)
            return function(x.plain, weight, bias) if out is None else out
        return host.call_as_plain_tensors(function, types, args, kwargs)


class HeadHook(NamedTuple):
    """A forward pre-hook. Pickles name this class."""

    backend: str

    def __call__(self, head: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        if torch.compiler.is_compiling() or len(args) != 1 or type(head) is not nn.Linear:
            return None
        x = args[0]
        if head.training or not may_fuse(x):
            return None
        if not x.is_cpu or x.numel() > FEW_ROWS * head.in_features:
            return None
        before, after = host.hook_tables(head)
        if len(before) > 1 or after or "forward" in vars(head):
            return None  # nobody else may be handed the marked input
        marked = x.as_subclass(_HeadInput)
        marked.plain, marked.backend = x, self.backend
        return (marked,)
