"""Finding out whether anything could watch or change what happens inside a module."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from .patches import require

_collector = require("transformers.utils.output_capturing:_active_collector")
_function_mode_count = require("torch._C:_len_torch_function_stack")
_function_modes = require("torch.overrides:_get_current_function_mode_stack")
_DeviceMode = require("torch.utils._device:DeviceContext")

# Instance attributes that make a call run something other than the class's `forward`. Accelerate's
# hooks and kernels from the Hub set the first, and `Module.compile` sets the second.
CALL_OVERRIDES = ("forward", "_compiled_call_impl")
# Instance attributes that hold a module's hooks before and after `forward`.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def hook_tables(module: nn.Module) -> tuple[Mapping[int, Any], Mapping[int, Any]]:
    """The module's hooks before and after `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def remove_hook(module: nn.Module, hook_id: int) -> None:
    """Remove a hook by its number. Its handle would not follow the module into a copy."""
    flags = module._forward_pre_hooks_with_kwargs, module._forward_hooks_always_called
    for table in (module._forward_pre_hooks, module._forward_hooks, *flags):
        table.pop(hook_id, None)


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has a hook before or after `forward`.

    Transformers' hooks for `output_hidden_states` and the like do not count. They stay on the
    modules for good, and do nothing unless `is_watched` says so.
    """
    before, after = hook_tables(module)
    return bool(before) or any(not _is_recorder(hook) for hook in after.values())


def _is_recorder(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def is_watched() -> bool:
    """Whether every module has a hook, this forward pass is asked for some inner output, or a
    `TorchFunctionMode` may change what PyTorch's functions do."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or _collector.get()
        or (_function_mode_count() and _has_foreign_function_mode())
    )


def _has_foreign_function_mode() -> bool:
    """`torch.set_default_device` and `with torch.device(...)` are modes that change no result."""
    return any(type(mode) is not _DeviceMode for mode in _function_modes())
