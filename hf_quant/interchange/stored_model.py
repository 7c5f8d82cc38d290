"""A saved model, quantized by any tool, as `convert` and `export` read it."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..checkpoint.checks import CheckpointFiles
from ..checkpoint.files import CONFIG, INDEX, WEIGHTS, name_matches, read_json_object
from ..checkpoint.meta_model import meta_model
from ..checkpoint.model_class import parse_config, saving_class
from ..checkpoint.model_ref import ModelRef
from ..checkpoint.reader import fetch_headers, weight_files
from ..config.manifest import CheckpointError

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
MODEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Each file has the settings that its name implies.
SETTINGS_FILES: dict[str, dict[str, Any]] = {
    "hf_quant_config.json": {},  # This is ModelOpt's, despite its name.
    "quantize_config.json": {"quant_method": "gptq"},
    "quant_config.json": {"quant_method": "awq"},
}


class Stored(Protocol):
    """What a reader is shown of a checkpoint. `StoredModel` describes the attributes."""

    config: dict[str, Any]
    quantization: dict[str, Any]

    @property
    def ref(self) -> object: ...

    @property
    def tensors(self) -> CheckpointFiles: ...


class StoredModel:
    """Making one reads only the config, so that a refusal need not wait for a download.

    Attributes:
        config: The config's JSON, without its quantization settings.
        quantization: Those settings. It is empty for a float model.
    """

    def __init__(self, ref: ModelRef) -> None:
        self.ref = ref
        self._tensors: CheckpointFiles | None = None
        self.config = read_json_object(ref.fetch([CONFIG])[0])
        found = [each.pop(key, None) for each in _configs(self.config) for key in QUANTIZATION_KEYS]
        self.quantization: dict[str, Any] = next(filter(None, found), {})
        self.quantization = self.quantization or self._settings_beside()
        if not isinstance(self.quantization, dict):
            raise CheckpointError(f"The quantization_config of {ref} is not an object.")

    def _settings_beside(self) -> dict[str, Any]:
        """The settings in another file, unless that has only been left beside float weights."""
        settings = settings_in_files(self.ref.find)
        names = weight_files(self.ref) if settings else []
        is_float = names and not sign_of_quantizing(CheckpointFiles(fetch_headers(self.ref, names)))
        return {} if is_float else settings

    @property
    def tensors(self) -> CheckpointFiles:
        """The reader of the weights, which are downloaded when it is first asked for."""
        return self.open_tensors() if self._tensors is None else self._tensors

    @property
    def has_weights(self) -> bool:
        return any(name.endswith((".safetensors", ".bin")) for name in self.ref.list_files())

    def open_tensors(self, headers_only: bool = False) -> CheckpointFiles:
        """Fetch the weights, or only what their files say of them, for `tensors`."""
        names = self.weight_names()
        self._tensors = CheckpointFiles(
            fetch_headers(self.ref, names) if headers_only else self.ref.fetch(names)
        )
        return self._tensors

    def weight_names(self) -> list[str]:
        names = weight_files(self.ref)
        if not names:  # AutoGPTQ names its one file after its settings.
            files = self.ref.list_files()
            names = [name for name in files if name_matches(name, ["[!.]*.safetensors"])]
            if len(names) != 1:
                raise self.ref.lacks(f"{WEIGHTS} or {INDEX}")
        if not CheckpointFiles.can_read(names):
            raise CheckpointError(f"The index of {self.ref} lists files that are not safetensors.")
        return names

    def config_with(self, quantization: dict[str, Any], model: PreTrainedModel) -> dict[str, Any]:
        """The config with these settings, under the names by which Transformers knows `model`.

        Each nested config gets the settings too, as the class of a single tower reads only that.
        """
        names = {"architectures": [type(model).__name__], "model_type": model.config.model_type}
        config = copy.deepcopy(self.config) | names
        if not (config.get("dtype") or config.get("torch_dtype")):
            config["dtype"] = str(model.config.dtype).removeprefix("torch.")
        for each in list(_configs(config)):
            each["quantization_config"] = quantization
        return config

    def fill_in_dtype(self, config: PreTrainedConfig) -> None:
        """Give a config that has no dtype that of the largest float tensor, which is no scale.

        Without the files, it is the dtype in which quantized models are published.
        """
        if config.dtype is not None:
            return
        names = self.weight_names() if self.has_weights else []
        files = CheckpointFiles(fetch_headers(self.ref, names))
        floats = (each for each in map(files.meta_tensor, files) if each.dtype in MODEL_DTYPES)
        largest = max(floats, key=Tensor.numel, default=None)
        config.dtype = torch.bfloat16 if largest is None else largest.dtype

    def point_at_weights(self, config: PreTrainedConfig) -> None:
        """Let `from_pretrained` find a weights file that has a name of its own."""
        if not weight_files(self.ref):
            (config.transformers_weights,) = self.weight_names()

    def meta_model(self) -> PreTrainedModel:
        config = parse_config(self.config)
        model_class = saving_class(config)
        if model_class is None:
            raise ValueError(
                f"{self.ref} has architectures={self.config.get('architectures')!r:.80}, which "
                f"Transformers {transformers.__version__} lacks. Remote code is never run."
            )
        self.fill_in_dtype(config)
        return meta_model(model_class, config)


def settings_in_files(find: Callable[[str], Path | None]) -> dict[str, Any]:
    """The settings that an older tool has left beside the config. `find` gives a file's path."""
    for name, implied in SETTINGS_FILES.items():
        if path := find(name):
            return implied | read_json_object(path)
    return {}


def sign_of_quantizing(files: CheckpointFiles) -> str | None:
    """A key that only a quantized checkpoint would have, or None."""
    for key in files:
        if key.endswith((".qweight", ".weight_scale", ".weight_scale_inv")):
            weight = f"{key.rpartition('.')[0]}.weight"
            if weight not in files or files.meta_tensor(weight).element_size() == 1:
                return key
    return None


def _configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A config, then those of the models within it."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and (value.get("model_type") or key == "text_config"):
            yield from _configs(value)
