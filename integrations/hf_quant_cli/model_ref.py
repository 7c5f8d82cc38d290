"""The model that a command names: its config, its class, and loading it."""

import os
import warnings
from argparse import Namespace
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedModel

from hf_quant.calibration.tokenizing import load_tokenizer
from hf_quant.checkpoint.files import read_json
from hf_quant.checkpoint.output import local_folder
from hf_quant.config import QUANT_METHOD, HfQuantConfig

from .settings import quantizing_flags


class Source:
    """Making one reads only the model's config."""

    def __init__(self, name: str, arguments: Namespace) -> None:
        self.name, self.arguments = os.path.expanduser(name), arguments
        self.dtype = getattr(arguments, "dtype", "auto")
        self.trust = {"trust_remote_code": arguments.trust_remote_code}
        self.folder = local_folder(name, ["config.json", "adapter_config.json"])
        self._check_config()
        self.config: Any = AutoConfig.from_pretrained(self.name, **self.trust)
        self.quantization = self._find_quantization()
        self.model_class = self._find_class()

    def _check_config(self) -> None:
        if (self.folder / "adapter_config.json").exists():
            raise ValueError(f"{self.name} is an adapter. Merge it into its model first.")
        if not (self.folder / "config.json").is_file():
            raise FileNotFoundError(f"{self.name} has no config.json, so it is not a model.")
        config = read_json(self.folder / "config.json")
        if not isinstance(config, dict):
            raise ValueError(f"The config.json of {self.name} is not a JSON object.")
        is_known = config.get("model_type") in transformers.CONFIG_MAPPING
        if "auto_map" in config and not (is_known or self.arguments.trust_remote_code):
            raise ValueError(
                f"{self.name} needs its own code. If you trust it, add --trust-remote-code."
            )

    def _find_quantization(self) -> HfQuantConfig | None:
        configs = (self.config, self.config.get_text_config(decoder=True))
        found = (getattr(each, "quantization_config", None) for each in configs)
        saved = next(filter(None, found), None)
        if saved and saved.get("quant_method") != QUANT_METHOD:
            raise ValueError(
                f"{self.name} was quantized with {saved.get('quant_method', 'another tool')}. "
                "Use its float original, or see `hf-quant convert`."
            )
        return HfQuantConfig.from_dict(saved) if saved else None

    def _find_class(self) -> Any:
        """The class that saved the model, so that whatever its task, its head is kept."""
        name = self.arguments.model_class or (self.config.architectures or [""])[0]
        if self.arguments.trust_remote_code:
            for auto, target in (getattr(self.config, "auto_map", None) or {}).items():
                if auto.startswith("AutoModel") and str(target).endswith(f".{name}"):
                    return getattr(transformers, auto)
        found = getattr(transformers, name, None) if name else None
        is_model = isinstance(found, type) and issubclass(found, PreTrainedModel)
        if not (is_model or (found and name.startswith("AutoModel"))):
            problem = f"Transformers has no model class {name}" if name else "No class is named"
            raise ValueError(
                f"{problem} for {self.name}. Give one, as in --model-class AutoModelForCausalLM."
            )
        return found

    def require_float(self) -> None:
        if self.quantization:
            raise ValueError(f"{self.name} is quantized already. Give its float original.")

    def load(self, config: HfQuantConfig | None = None, **options: Any) -> Any:
        """A float model is quantized with `config`. A quantized one takes only how to load."""
        if config and self.quantization:
            if flags := quantizing_flags(self.arguments):
                raise ValueError(f"{self.name} is quantized already, so leave out {flags[0]}.")
            # It says that the other settings are ignored, and none was given.
            warnings.filterwarnings("ignore", "You passed `quantization_config`")
        if config:
            options["quantization_config"] = config
        try:
            model, loading = self.model_class.from_pretrained(
                self.name, dtype=self.dtype, output_loading_info=True, **self.trust, **options
            )
        except SafetensorError as error:
            raise OSError(f"A weights file of {self.name} is damaged: {error}") from error
        if missing := sorted(loading["missing_keys"]):
            problem = f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}."
            if not self.arguments.model_class:
                raise ValueError(
                    f"{problem} To go on with random ones, add --model-class "
                    f"{self.model_class.__name__}."
                )
            warnings.warn(f"hf_quant: {problem} They are random.", stacklevel=2)
        return model

    def tokenizer(self) -> Any:
        return load_tokenizer(self.name, **self.trust)
