"""Device maps, and the weights that Accelerate has offloaded."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device, offload_weight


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
    """Also while its weights have been brought in."""
    return bool(getattr(getattr(module, "_hf_hook", None), "offload", False))


def replace_offloaded(module: Any, attribute: str, tensor: Tensor) -> None:
    """Change what Accelerate holds for a module's parameter, in memory or on disk."""
    weights, name = module._hf_hook.weights_map, attribute
    while hasattr(weights, "prefix"):
        weights, name = weights.dataset, weights.prefix + name
    if name in getattr(weights, "index", ()) and name not in weights.state_dict:
        path = weights.index[name]["safetensors_file"]
        os.remove(path)  # not overwritten, as it may still be mapped
        offload_weight(tensor.cpu(), name, os.path.dirname(path), weights.index)
    else:
        getattr(weights, "state_dict", weights)[name] = tensor.cpu()
