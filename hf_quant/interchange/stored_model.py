"""A saved model, quantized by any tool, as `convert` and `export` read it."""

import copy
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedModel

from ..checkpoint.checks import CheckpointFiles
from ..checkpoint.files import CONFIG, INDEX, WEIGHTS, name_matches, read_json_object, write_json
from ..checkpoint.meta_model import meta_model
from ..checkpoint.model_ref import ModelRef
from ..checkpoint.reader import weight_files
from ..config.manifest import CheckpointError

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
OLD_GPTQ_CONFIG = "quantize_config.json"


class StoredModel:
    """Making one reads only the config, so that a refusal need not wait for a download.

    Attributes:
        config: The config's JSON, without its quantization settings.
        quantization: Those settings. It is empty for a float model.
    """

    def __init__(self, ref: ModelRef) -> None:
        self.ref = ref
        self.config = read_json_object(ref.fetch([CONFIG])[0])
        found = [each.pop(key, None) for each in _configs(self.config) for key in QUANTIZATION_KEYS]
        self.quantization: dict[str, Any] = next(filter(None, found), {})
        if not self.quantization and (path := ref.find(OLD_GPTQ_CONFIG)):
            self.quantization = {"quant_method": "gptq"} | read_json_object(path)
        if not isinstance(self.quantization, dict):
            raise CheckpointError(f"The quantization_config of {ref} is not an object.")

    @functools.cached_property
    def tensors(self) -> CheckpointFiles:
        """The reader of the weights, which are downloaded when it is first asked for."""
        names = weight_files(self.ref)
        if not names:  # AutoGPTQ names its one file after its settings.
            files = self.ref.list_files()
            names = [name for name in files if name_matches(name, ["[!.]*.safetensors"])]
            if len(names) != 1:
                raise self.ref.lacks(f"{WEIGHTS} or {INDEX}")
        if not CheckpointFiles.can_read(names):
            raise CheckpointError(f"The index of {self.ref} lists files that are not safetensors.")
        return CheckpointFiles(self.ref.fetch(names))

    def config_with(self, quantization: dict[str, Any]) -> dict[str, Any]:
        """The config with these settings.

        Each nested config gets them too, as the class of a single tower reads only that one.
        """
        config = copy.deepcopy(self.config)
        for each in list(_configs(config)):
            each["quantization_config"] = quantization
        return config

    def meta_model(self) -> PreTrainedModel:
        name = (self.config.get("architectures") or [None])[0]
        model_class = getattr(transformers, str(name), None)
        if not isinstance(model_class, type) or not issubclass(model_class, PreTrainedModel):
            raise ValueError(
                f"{self.ref} has architectures={self.config.get('architectures')!r:.80}, which "
                f"Transformers {transformers.__version__} lacks. Remote code is never run."
            )
        # Go through a file, because only `from_pretrained` restores the config's encoded Infinity
        # and NaN.
        with tempfile.TemporaryDirectory() as folder:
            write_json(Path(folder) / CONFIG, self.config)
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return meta_model(model_class, config)


def _configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A config, then those of the models within it."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and (value.get("model_type") or key == "text_config"):
            yield from _configs(value)
