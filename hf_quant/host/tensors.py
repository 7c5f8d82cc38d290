"""PyTorch's private names for what a module holds, and for calls on a subclass of Tensor."""

from typing import Any

import torch
from torch import nn

# Instance attributes that hold a module's submodules and tensors.
CONTENT_TABLES = ("_modules", "_parameters", "_buffers")


def submodule_table(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of submodules by name. Unlike `children`, it lists repeats."""
    return module._modules


def tensor_table(module: nn.Module, name: str) -> dict[str, Any]:
    """The module's own dict that holds this buffer, or else its dict of parameters."""
    return module._buffers if name in module._buffers else module._parameters


def call_as_plain_tensors(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Finish a `__torch_function__` call as if no argument were of a subclass."""
    return torch._C._disabled_torch_function_impl(function, types, args, kwargs or {})
