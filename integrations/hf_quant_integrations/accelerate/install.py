"""The one call that installs the exchange."""

import itertools
import sys
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.amp import GradScaler

from .checkpoints import STEM, load_errors, save_errors
from .exchange import GradientExchange
from .hook import Hook, find_ddp

if TYPE_CHECKING:
    from accelerate import Accelerator
    from transformers import Trainer

# Numbers the models of each accelerator, whose errors share a folder.
_numbers: "weakref.WeakKeyDictionary[Accelerator, itertools.count[int]]" = (
    weakref.WeakKeyDictionary()
)


def quantize_gradients(
    target: "torch.nn.Module | Trainer",
    accelerator: "Accelerator | None" = None,
    *,
    scaler: GradScaler | None = None,
    **settings: Any,
) -> GradientExchange:
    """Make DDP exchange its gradients in 4 or 8 bits. Call it on every rank, before training.

    Args:
        target: A `DistributedDataParallel` model, a model that `accelerator` has prepared, or a
            `Trainer`. Where the last two run in one process, there is nothing to install.
        accelerator: Its `save_state` and `load_state` then include the error buffers.
        scaler: The loss scaler, if there is one. An accelerator or a Trainer supplies its own.
        settings: Those of `GradientExchange`, except `process_group`, which is the model's.
    """
    if "process_group" in settings:
        raise TypeError("process_group cannot be set: the exchange uses that of the DDP model.")
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, got {type(scaler).__name__}.")
    if not isinstance(target, torch.nn.Module):
        if not _is_a(target, "transformers", "Trainer"):
            raise TypeError(f"target must be a model or a Trainer, got {type(target).__name__}.")
        if accelerator is not None or scaler is not None:
            raise TypeError("A Trainer has its own accelerator and scaler, so pass neither.")
        return _for_trainer(target, settings)
    if accelerator is not None:
        if not _is_a(accelerator, "accelerate", "Accelerator"):
            raise TypeError(
                f"accelerator must be an Accelerator, got {type(accelerator).__name__}."
            )
        if accelerator.num_processes == 1:
            return _for_one_process(settings)
        scaler = scaler or accelerator.scaler
    model = find_ddp(target, "Wrap it, or pass it through accelerator.prepare, first.")
    with torch.accelerator.device_index(model.device.index):  # NCCL talks from the current one
        exchange = GradientExchange(process_group=model.process_group, **settings)
    Hook(exchange, model, scaler)
    if accelerator is not None:
        _join_checkpoints(exchange, accelerator)
    return exchange


def _is_a(value: object, package: str, name: str) -> bool:
    """`isinstance`, without importing a library that the program does not use."""
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


def _for_one_process(settings: dict[str, Any]) -> GradientExchange:
    """Ignore `devices_per_node`, so that a script for several nodes also runs in one process."""
    settings = {name: each for name, each in settings.items() if name != "devices_per_node"}
    return GradientExchange(**settings)


def _for_trainer(trainer: "Trainer", settings: dict[str, Any]) -> GradientExchange:
    from .trainer import ExchangeCallback

    if trainer.accelerator.num_processes == 1:
        return _for_one_process(settings)
    exchange = GradientExchange(**settings)
    ExchangeCallback(exchange, trainer).attach()
    return exchange


def _join_checkpoints(exchange: GradientExchange, accelerator: "Accelerator") -> None:
    """Make the accelerator save and load each rank's own error buffers.

    Its `register_for_checkpointing` would save only the first rank's, and give them to all.
    """
    number = next(_numbers.setdefault(accelerator, itertools.count()))
    stem = f"{STEM}_{number}" if number else STEM
    accelerator.register_save_state_pre_hook(
        lambda models, weights, folder: save_errors(exchange, folder, stem)
    )
    accelerator.register_load_state_pre_hook(
        lambda models, folder: load_errors(exchange, folder, stem)
    )
