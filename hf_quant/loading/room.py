"""The GPU memory that an automatic device map must leave free for the load's own work."""

from collections.abc import Sequence
from typing import Any

import torch


def leave_room(
    max_memory: dict[Any, Any], rooms: Sequence[int], tensor_bytes: Sequence[float]
) -> dict[Any, Any]:
    """Lower the GPUs' limits, so that each keeps the first of `rooms` that leaves space for the
    model, or else the last. `tensor_bytes` has the size of each of the model's tensors.

    Transformers has already cut each GPU's limit down to its share of the model. So the room is
    taken from the memory that is really free, and a limit falls only if it reaches into that.
    """
    gpus = [device for device, size in max_memory.items() if isinstance(device, int) and size > 0]
    if not gpus or not rooms:
        return max_memory
    free = {device: free_bytes(device) or max_memory[device] for device in gpus}
    # A map cannot fill a GPU to the last byte, as it never splits a layer.
    needed = 1.05 * sum(tensor_bytes) + len(gpus) * max(tensor_bytes, default=0)
    for room in rooms:
        limits = {device: max(min(max_memory[device], free[device] - room), 0) for device in gpus}
        if sum(limits.values()) >= needed:
            break
    return max_memory | limits


def free_bytes(index: int) -> int | None:
    """What PyTorch could still allocate on an accelerator, or None if it cannot say."""
    module = torch.get_device_module()
    if not hasattr(module, "mem_get_info") or index >= module.device_count():
        return None
    cached = module.memory_reserved(index) - module.memory_allocated(index)
    return module.mem_get_info(index)[0] + cached
