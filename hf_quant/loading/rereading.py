"""Reading a float checkpoint's weights again, one at a time, after its load."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from .. import host
from ..checkpoint.reader import CheckpointReader

SAMPLES = 61


class FloatWeights:
    """Gives calibration each float weight again, so that none need stay in memory."""

    def __init__(self, model: PreTrainedModel, files: list[str] | None, conversions: list[Any]):
        """`model` is still float, and on the meta device."""
        stored = _key_readers(files or [])
        # The converters look up float weights that the load will replace, so they get a copy.
        self._readers = host.weight_readers(copy.deepcopy(model), conversions, stored)
        self._samples: dict[str, Tensor] = {}

    def remember(self, name: str, weight: Tensor) -> None:
        """Keep a sample of the loaded weight, so that `read` can tell if the file has changed."""
        self._samples[name] = _sample(weight)
        # A weight that no file holds came in the caller's state dict, which is in memory anyway.
        if name not in self._readers:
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


def _key_readers(files: list[str]) -> dict[str, Callable[[], Tensor]]:
    pickles = [path for path in files if not str(path).endswith(".safetensors")]
    reader = CheckpointReader(path for path in files if path not in pickles)
    readers: dict[str, Callable[[], Tensor]] = {
        key: functools.partial(reader.read, key) for key in reader
    }
    for path in pickles:
        keys = load_state_dict(path, map_location="meta")
        readers |= {key: functools.partial(_read_pickled, path, key) for key in keys}
    return readers


def _read_pickled(path: str, key: str) -> Tensor:
    return load_state_dict(path)[key]
