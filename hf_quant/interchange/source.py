"""A checkpoint that is read a tensor at a time, and the empty model that it belongs to."""

import copy
import functools
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel

from .. import host
from ..checkpoint.files import INDEX, WEIGHTS, Location, read_json, write_json
from ..checkpoint.output import local_folder
from ..config.manifest import CheckpointError
from ..nn.ties import tie_groups

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
OLD_GPTQ_CONFIG = "quantize_config.json"


class Source:
    """A folder or a Hub id. No weights are fetched until one is asked for."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._root = local_folder(location, ["config.json", OLD_GPTQ_CONFIG, INDEX])
        if not (self._root / "config.json").is_file():
            raise FileNotFoundError(f"{location} has no config.json.")
        self.config = _read_object(self._root / "config.json")  # loses its quantization settings
        found = [each.pop(key, None) for each in _configs(self.config) for key in QUANTIZATION_KEYS]
        self.quantization: dict[str, Any] = next(filter(None, found), {})
        if not self.quantization and (self._root / OLD_GPTQ_CONFIG).is_file():
            self.quantization = {"quant_method": "gptq"} | _read_object(
                self._root / OLD_GPTQ_CONFIG
            )
        if not isinstance(self.quantization, dict):
            raise CheckpointError(f"The quantization_config of {location} is not an object.")

    @functools.cached_property
    def paths(self) -> list[Path]:
        if (self._root / INDEX).is_file() and not (self._root / WEIGHTS).is_file():
            shards = _read_object(self._root / INDEX).get("weight_map")
            if not isinstance(shards, dict):
                raise CheckpointError(f"{self._root / INDEX} has no weight_map.")
            names = sorted(set(map(str, shards.values())))
            root = local_folder(self.location, names)
            return [root / name for name in names]
        for pattern in (WEIGHTS, "[!.]*.safetensors"):  # AutoGPTQ names its file by its settings
            paths = list(local_folder(self.location, [pattern]).glob(pattern))
            if len(paths) == 1:
                return paths
        raise FileNotFoundError(f"{self.location} has neither {WEIGHTS} nor {INDEX}.")

    @functools.cached_property
    def files(self) -> dict[str, Any]:
        """The open file of each key."""
        files: dict[str, Any] = {}
        for path in self.paths:
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"{path} is missing or damaged: {error}") from error
            if twice := files.keys() & set(file.keys()):
                raise CheckpointError(f"{min(twice)} is in {path.name} and in another shard.")
            files.update(dict.fromkeys(file.keys(), file))
        return files

    def read(self, key: str) -> Tensor:
        if key not in self.files:
            raise CheckpointError(f"The checkpoint lacks {key}.")
        return self.files[key].get_tensor(key).clone()  # bytes in a file need not be aligned

    def config_with(self, quantization: dict[str, Any]) -> dict[str, Any]:
        """The config with these settings, which each tower's class needs in its own part too."""
        config = copy.deepcopy(self.config)
        for each in list(_configs(config)):
            each["quantization_config"] = quantization
        return config

    def skeleton(self) -> PreTrainedModel:
        """The float model, on the meta device."""
        name = (self.config.get("architectures") or [None])[0]
        model_class = getattr(transformers, str(name), None)
        if not isinstance(model_class, type) or not issubclass(model_class, PreTrainedModel):
            raise ValueError(
                f"{self.location} has architectures={self.config.get('architectures')!r}, which "
                f"Transformers {transformers.__version__} lacks. Remote code is never run."
            )
        with tempfile.TemporaryDirectory() as folder:  # only a file's special floats are decoded
            write_json(Path(folder) / "config.json", self.config)
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return host.meta_model(model_class, config, config.dtype or torch.float32)


def _configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A config, then those of the models within it."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and (value.get("model_type") or key == "text_config"):
            yield from _configs(value)


def _read_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not hold a JSON object.")
    return value


def require_complete(skeleton: PreTrainedModel, names: Collection[str]) -> None:
    """Raise if the model would load with some weight left random."""
    ties = tie_groups(skeleton)
    for name in skeleton.state_dict():
        is_held = any(each in names for each in ties.get(name, [name]))
        if not is_held and not host.is_optional_key(skeleton, name):
            raise CheckpointError(f"The checkpoint lacks {name}.")


def require_shape(name: str, found: Collection[int], expected: Collection[int]) -> None:
    if tuple(found) != tuple(expected):
        raise CheckpointError(
            f"{name} has shape {tuple(found)}, but the config gives it {tuple(expected)}."
        )


def grouped(names: Mapping[str, str]) -> dict[str, list[str]]:
    """The keys that have each value."""
    groups: dict[str, list[str]] = {}
    for name, group in names.items():
        groups.setdefault(group, []).append(name)
    return groups
