"""Device maps, and the weights that Accelerate has offloaded."""

import os
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from accelerate.utils import named_module_tensors
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device, offload_weight

from .hub_kernels import is_equivalent_kernel

# What `moving_hook` reads of a module, beside its `forward`, and of the hook.
HOOK_ATTRIBUTES = ("_hf_hook", "_old_forward")
HOOK_SETTINGS = ("execution_device", "offload", "io_same_device")


def placement(device_map: Any, name: str) -> str | None:
    """The device that a map gives a parameter, or "disk"."""
    return str(get_device(device_map, name)) if isinstance(device_map, dict) else None


def goes_to_disk(device_map: Any, name: str) -> bool:
    return placement(device_map, name) == "disk"


def execution_device(module: nn.Module) -> torch.device:
    """Where a module computes. An offloaded one is brought there."""
    parameter = next(module.parameters(), None)
    if parameter is not None and not parameter.is_meta:
        return parameter.device
    hooks = (getattr(each, "_hf_hook", None) for each in module.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((device for device in devices if device is not None), "cpu"))


def is_offloaded(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def is_offloaded_module(module: nn.Module) -> bool:
    """Whether Accelerate offloads this module, even if its weights are in memory just now."""
    return bool(getattr(getattr(module, "_hf_hook", None), "offload", False))


def moving_hook(module: nn.Module) -> Any:
    """Accelerate's hook, if all that the module's call does beside its class's `forward` is to move
    its arguments to a device. A model that is spread over GPUs has one on every module."""
    state: Any = vars(module)
    hook, outer, inner = state.get("_hf_hook"), state.get("forward"), state.get("_old_forward")
    if type(hook) is not AlignDevicesHook or hook.offload or hook.io_same_device:
        return None
    is_accelerates = getattr(getattr(outer, "func", None), "__module__", "") == "accelerate.hooks"
    is_own = inner == type(module).forward.__get__(module) or is_equivalent_kernel(module, inner)
    return hook if is_accelerates and is_own and hook.execution_device is not None else None


def offload_files(model: nn.Module) -> set[str]:
    """The files that the model reads its offloaded tensors from. They may be its checkpoint's."""
    files = set()
    for module in model.modules():
        outer = getattr(module, "_hf_hook", None)
        for hook in getattr(outer, "hooks", [outer]):
            if not getattr(hook, "offload", False):
                continue
            for attribute, _ in named_module_tensors(module, recurse=hook.place_submodules):
                store, name = _store_and_name(hook, attribute)
                if _is_on_disk(store, name) and "safetensors_file" in store.index[name]:
                    files.add(store.index[name]["safetensors_file"])
    return files


def replace_offloaded(module: Any, attribute: str, tensor: Tensor) -> None:
    """Change what Accelerate holds for a module's parameter, in memory or on disk."""
    store, name = _store_and_name(module._hf_hook, attribute)
    if _is_on_disk(store, name):
        path = store.index[name]["safetensors_file"]
        os.remove(path)  # The file may still be mapped, so it must not be overwritten.
        offload_weight(tensor.cpu(), name, os.path.dirname(path), store.index)
    else:
        getattr(store, "state_dict", store)[name] = tensor.cpu()


def _store_and_name(hook: Any, attribute: str) -> tuple[Any, str]:
    """The mapping that holds a whole model's offloaded tensors, and this one's key in it."""
    store, name = hook.weights_map, attribute
    while hasattr(store, "prefix"):
        store, name = store.dataset, store.prefix + name
    return store, name


def _is_on_disk(store: Any, name: str) -> bool:
    return name in getattr(store, "index", ()) and name not in store.state_dict
