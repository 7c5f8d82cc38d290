"""A saved model, quantized by any tool, as `convert` and `export` read it."""

import copy
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..checkpoint.checks import CheckpointFiles, Files
from ..checkpoint.files import CONFIG, INDEX, WEIGHTS, name_matches, read_json_object
from ..checkpoint.meta_model import meta_model
from ..checkpoint.model_class import parse_config, saving_class
from ..checkpoint.model_ref import ModelRef
from ..checkpoint.reader import fetch_headers, weight_files
from ..config.manifest import CheckpointError

# Early releases of compressed-tensors wrote this key, also for floats. Transformers ignores it.
OLD_SETTINGS_KEY = "compression_config"
MODEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Each file has the settings that its name implies.
SETTINGS_FILES: dict[str, dict[str, Any]] = {
    "hf_quant_config.json": {},  # This is ModelOpt's, despite its name.
    "quantize_config.json": {"quant_method": "gptq"},
    "quant_config.json": {"quant_method": "awq"},
}
TELLING_ENDINGS = (".qweight", ".SCB", ".weight.absmax", ".bitmask")
# A float model may have scales too, so these count only beside a tensor of codes.
SCALE_KEY = re.compile(r"(.+?)[._](weight_scale|qscale_weight|scales?)(_inv)?")
CODE_ENDINGS = ("", ".weight", ".weight_packed", "_blocks")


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
        # This names the source's weights file, so a config for other weights must not keep it.
        self._named_weights = self.config.pop("transformers_weights", None)
        settings = _take(self.config, "quantization_config")
        old = _take(self.config, OLD_SETTINGS_KEY)
        self.quantization: dict[str, Any] = settings or self._settings_beside(old)
        if not isinstance(self.quantization, dict):
            raise CheckpointError(f"The quantization_config of {ref} is not an object.")

    def _settings_beside(self, old: dict[str, Any]) -> dict[str, Any]:
        """Settings where Transformers does not look, unless they were left beside float weights."""
        settings = old or _settings_in_own_file(self.ref.find)
        names = self._files_of_a_load() if settings else []
        if not CheckpointFiles.can_read(names):
            return settings
        return settings if sign_of_quantizing(fetch_headers(self.ref, names)) else {}

    def _files_of_a_load(self) -> list[str]:
        """The weights files that `from_pretrained` would find. Its usual pickles are left out."""
        if not self._named_weights:
            return weight_files(self.ref)
        if names := weight_files(self.ref, [str(self._named_weights)]):
            return names
        raise self.ref.lacks(self._named_weights)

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
        names = self._files_of_a_load()
        if not names:  # AutoGPTQ names its one file after its settings.
            files = self.ref.list_files()
            names = [name for name in files if name_matches(name, ["[!.]*.safetensors"])]
            if len(names) != 1:
                raise self.ref.lacks(f"{WEIGHTS} or {INDEX}")
        if not CheckpointFiles.can_read(names):
            raise CheckpointError(f"The weights files of {self.ref} are not all safetensors.")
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
        if self._named_weights:
            config.transformers_weights = self._named_weights
        elif not weight_files(self.ref):
            (config.transformers_weights,) = self.weight_names()

    def meta_model(self) -> PreTrainedModel:
        config = parse_config(self.config)
        model_class = saving_class(config)
        if not config.architectures:
            raise ValueError(f"The config of {self.ref} has no architectures to name its class.")
        if model_class is None:
            raise ValueError(
                f"{self.ref} has architectures={self.config.get('architectures')!r:.80}, which "
                f"Transformers {transformers.__version__} lacks. Remote code is never run."
            )
        self.fill_in_dtype(config)
        return meta_model(model_class, config)


def settings_in_files(find: Callable[[str], Path | None]) -> dict[str, Any]:
    """The settings in any of the places where tools leave them. `find` gives a file's path."""
    config = read_json_object(path) if (path := find(CONFIG)) else {}
    found = _take(config, "quantization_config") or _take(config, OLD_SETTINGS_KEY)
    return found or _settings_in_own_file(find)


def _settings_in_own_file(find: Callable[[str], Path | None]) -> dict[str, Any]:
    for name, implied in SETTINGS_FILES.items():
        if path := find(name):
            return implied | read_json_object(path)
    return {}


def sign_of_quantizing(files: Files) -> str | None:
    """A key that only a quantized checkpoint would have, or None."""
    # Each file gets a reader of its own, since a float checkpoint may repeat a key in two shards.
    readers = (CheckpointFiles([file]) for file in files or ())
    reader_of = {key: reader for reader in readers for key in reader}

    def holds_codes(key: str) -> bool:
        if key not in reader_of:
            return False
        tensor = reader_of[key].meta_tensor(key)
        return tensor.dim() > 1 and (tensor.itemsize == 1 or not tensor.is_floating_point())

    for key in reader_of:
        scale = SCALE_KEY.fullmatch(key)
        is_beside_codes = scale and any(holds_codes(scale[1] + each) for each in CODE_ENDINGS)
        if is_beside_codes or key.endswith(TELLING_ENDINGS):
            return key
    return None


def _take(config: dict[str, Any], key: str) -> Any:
    """Remove a key from a config and those within it, and return its first value."""
    found = [each.pop(key, None) for each in _configs(config)]
    return next(filter(None, found), {})


def _configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A config, then those of the models within it."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and (value.get("model_type") or key == "text_config"):
            yield from _configs(value)
