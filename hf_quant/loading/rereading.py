"""Reading a float checkpoint's weights again, one at a time, after its load."""

import copy
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from .. import host
from ..checkpoint.reader import CheckpointReader

SAMPLES = 61  # how many of a weight's values are kept, to notice a file that changes
PICKLE_OPENINGS = 8  # how often a pickle is opened, at most, to read all of it in order


class FloatWeights:
    """Gives calibration each float weight again, so that none need stay in memory."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._readers = dict(readers)
        self._samples: dict[str, Tensor] = {}

    @classmethod
    def in_files(
        cls, model: PreTrainedModel, files: list[str] | None, conversions: list[Any]
    ) -> "FloatWeights":
        """The weights in a checkpoint's files. `model` is still float, and on the meta device."""
        # The converters look up float weights that the load will replace, so they get a copy.
        return cls(
            host.weight_readers(copy.deepcopy(model), conversions, _key_readers(files or []))
        )

    def __contains__(self, name: object) -> bool:
        return name in self._readers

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
    pickled = _PickleReader()
    for path in pickles:
        keys = load_state_dict(path, map_location="meta")
        readers |= {key: functools.partial(pickled.read, path, key) for key in keys}
    return readers


class _PickleReader:
    """Keeps the latest pickle open, since opening one goes through all of its tensors.

    The pages that were read stay in memory while it is open, so it is closed now and then.
    """

    def __init__(self) -> None:
        self._path, self._bytes_left = "", 0
        self._tensors: dict[str, Tensor] = {}

    def read(self, path: str, key: str) -> Tensor:
        if path != self._path or self._bytes_left <= 0:
            self._path, self._tensors = "", {}
            self._tensors, self._path = load_state_dict(path), path
            self._bytes_left = os.path.getsize(path) // PICKLE_OPENINGS
        self._bytes_left -= self._tensors[key].nbytes
        return self._tensors[key].clone()  # a view would keep the whole file mapped
