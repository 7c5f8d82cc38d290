"""The `--device` flag."""

import torch


def require_device(name: str) -> None:
    """Raise unless this machine has the device, before any weight is fetched for it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    names = ["auto", "cpu"]
    if accelerator is not None:
        count = torch.accelerator.device_count()
        names += [accelerator.type, *(f"{accelerator.type}:{index}" for index in range(count))]
    if name not in names:
        raise ValueError(f"There is no device {name} here. --device takes {', '.join(names)}.")
