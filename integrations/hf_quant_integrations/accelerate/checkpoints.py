"""Error buffers in the checkpoints of Accelerate and Trainer: a file for each rank."""

import os
import warnings
from pathlib import Path

import torch

from .exchange import GradientExchange

STEM = "gradient_exchange"


def save_errors(exchange: GradientExchange, folder: str | os.PathLike[str], stem: str) -> None:
    path = _file(folder, stem)
    partial = path.with_suffix(".partial")  # A crash must not leave a damaged file.
    torch.save(exchange.state_dict(), partial)
    partial.replace(path)


def load_errors(exchange: GradientExchange, folder: str | os.PathLike[str], stem: str) -> None:
    """Load this rank's error buffers, or warn and start from zeros if that cannot be done.

    Zeros are a valid start, so training may resume on other ranks, or from a run without the hook.
    """
    path = _file(folder, stem)
    try:
        exchange.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # What torch.load raises depends on how the file is damaged.
        exchange.reset()
        warnings.warn(
            f"The gradient exchange starts with empty error buffers, as it cannot use {path}: "
            f"{type(error).__name__}: {error}",
            stacklevel=2,
        )


def _file(folder: str | os.PathLike[str], stem: str) -> Path:
    return Path(folder, f"{stem}_rank{torch.distributed.get_rank()}.pt")
