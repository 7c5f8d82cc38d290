"""Error buffers in the checkpoints of Accelerate and Trainer: a file for each rank."""

import os
import warnings
from pathlib import Path

import torch

from .exchange import GradientExchange

STEM = "gradient_exchange"


def save_errors(exchange: GradientExchange, folder: str | os.PathLike[str], stem: str) -> None:
    path = _file(folder, stem)
    partial = path.with_suffix(".partial")  # so that a crash leaves no damaged file
    torch.save(exchange.state_dict(), partial)
    partial.replace(path)


def load_errors(exchange: GradientExchange, folder: str | os.PathLike[str], stem: str) -> None:
    """Zero is a sound error, so a run may resume on other ranks, or from one without the hook."""
    path = _file(folder, stem)
    try:
        exchange.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # what torch.load raises for a damaged file depends on the damage
        exchange.reset()
        warnings.warn(
            f"The gradient exchange starts with empty error buffers, as it cannot use {path}: "
            f"{type(error).__name__}: {error}",
            stacklevel=2,
        )


def _file(folder: str | os.PathLike[str], stem: str) -> Path:
    return Path(folder, f"{stem}_rank{torch.distributed.get_rank()}.pt")
