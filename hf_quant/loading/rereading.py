"""Reading a float checkpoint's weights again, one at a time, after its load."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from .. import host

SAMPLES = 61


class SourceWeights:
    def __init__(self, model: PreTrainedModel, files: list[str] | None, conversions: list[Any]):
        """`model` is still float, and on the meta device."""
        stored = {key: read for path in files or () for key, read in _readers(path).items()}
        # A copy, as converters look up the float weights that are about to be replaced.
        self._readers = host.weight_readers(copy.deepcopy(model), conversions, stored)
        self._samples: dict[str, Tensor] = {}

    def remember(self, name: str, weight: Tensor) -> None:
        """Note what the loader gave, so that `read` can be sure of giving the same."""
        self._samples[name] = _sample(weight)
        if name not in self._readers:  # from the caller's state dict, which is in memory anyway
            kept = weight.cpu()
            self._readers[name] = lambda: kept

    def read(self, name: str) -> Tensor:
        """The weight, on the CPU, as the float module would hold it."""
        weight, seen = self._readers[name](), self._samples.get(name)
        if seen is not None:
            weight = weight.to(seen.dtype)
            if not torch.equal(_sample(weight), seen):
                raise ValueError(f"{name} changed in the checkpoint while it was being quantized.")
        return weight


def _sample(weight: Tensor) -> Tensor:
    places = torch.arange(SAMPLES) * (weight.numel() - 1) // (SAMPLES - 1)
    return weight.detach().take(places.to(weight.device)).cpu()


def _readers(path: str) -> dict[str, Callable[[], Tensor]]:
    # A file is opened for each tensor, so that the pages that were read do not stay mapped.
    if str(path).endswith(".safetensors"):
        with safe_open(path, framework="pt") as file:
            return {key: functools.partial(_read_safetensor, path, key) for key in file.keys()}  # noqa: SIM118
    keys = load_state_dict(path, map_location="meta")
    return {key: functools.partial(_read_pickled, path, key) for key in keys}


def _read_safetensor(path: str, key: str) -> Tensor:
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(key)


def _read_pickled(path: str, key: str) -> Tensor:
    return load_state_dict(path)[key]
