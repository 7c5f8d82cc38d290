"""The model that a command names: its config, its class, its tokenizer, and loading it."""

import copy
import warnings
from argparse import Namespace
from collections.abc import Collection
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedModel

from hf_quant.calibration.tokenizing import Tokenizers, load_tokenizer
from hf_quant.checkpoint.card import auto_class_for_own_code
from hf_quant.checkpoint.files import CONFIG, read_json_object
from hf_quant.checkpoint.meta_model import meta_model
from hf_quant.checkpoint.model_ref import ModelRef
from hf_quant.config import QUANT_METHOD, HfQuantConfig
from hf_quant.host import Origin

from .devices import require_device
from .settings import quantizing_flags


class NamedModel:
    """Making one reads only the model's config.

    Attributes:
        quantization: The settings with which hf_quant saved the model. None if it is float.
        runs_own_code: Whether its class comes with the model, and not from Transformers.
    """

    def __init__(self, ref: ModelRef, arguments: Namespace) -> None:
        self.ref, self.name, self.arguments = ref, str(ref), arguments
        self.dtype = getattr(arguments, "dtype", "auto")
        require_device(getattr(arguments, "device", "auto"))
        self._options = {"trust_remote_code": arguments.trust_remote_code, **ref.loading_options}
        self._check_config()
        self.config: Any = AutoConfig.from_pretrained(ref.name, **self._options)
        self.quantization = self._find_quantization()
        auto_map = getattr(self.config, "auto_map", None) if arguments.trust_remote_code else None
        self.model_class = self._find_class(auto_map)
        self.runs_own_code = self.model_class.__name__ in (auto_map or ())

    @classmethod
    def of(cls, arguments: Namespace) -> "NamedModel":
        """The command's MODEL."""
        return cls(ModelRef(arguments.model, arguments.revision, arguments.subfolder), arguments)

    def _check_config(self) -> None:
        if self.ref.has("adapter_config.json"):
            raise ValueError(f"{self.name} is an adapter. Merge it into its model first.")
        config = read_json_object(self.ref.fetch([CONFIG])[0])
        is_known = str(config.get("model_type")) in transformers.CONFIG_MAPPING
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

    def _find_class(self, auto_map: Any) -> Any:
        """By default the class that saved the model, which keeps its head whatever its task."""
        name = self.arguments.model_class or (self.config.architectures or [""])[0]
        if auto := auto_class_for_own_code(auto_map, name):
            return getattr(transformers, auto)
        found = getattr(transformers, name, None) if name else None
        is_model = isinstance(found, type) and issubclass(found, PreTrainedModel)
        if not (is_model or (found and name.startswith("AutoModel"))):
            problem = f"Transformers has no model class {name}" if name else "No class is named"
            raise ValueError(
                f"{problem} for {self.name}. Give one, as in --model-class AutoModelForCausalLM."
            )
        return found

    @property
    def positions(self) -> int | None:
        """How many tokens the model can read, if it has a limit."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 1 else None

    def meta_model(self) -> Any:
        """A new float model without weights."""
        config = copy.copy(self.config)
        if self.runs_own_code and self.ref.commit:
            # An Auto class would take the code of a Hub id from the newest commit.
            self.ref.fetch([name for name in self.ref.list_files() if name.endswith(".py")])
            config.name_or_path = str(self.ref.folder)
        dtype = None if self.dtype == "auto" else getattr(torch, self.dtype)
        return meta_model(self.model_class, config, dtype, self.arguments.trust_remote_code)

    def require_float(self) -> None:
        if self.quantization:
            raise ValueError(f"{self.name} is quantized already. Give its float original.")

    def refuse_quantizing_twice(self) -> None:
        if self.quantization and (flags := quantizing_flags(self.arguments)):
            raise ValueError(f"{self.name} is quantized already, so leave out {flags[0]}.")

    def report_missing(self, missing: Collection[str]) -> None:
        """Raise if the files lack weights, or only warn if the user has chosen the class."""
        if not missing:
            return
        problem = f"{self.name} lacks {len(missing)} of its weights, such as {min(missing)}."
        if not self.arguments.model_class:
            raise ValueError(
                f"{problem} To go on with random ones, add --model-class "
                f"{self.model_class.__name__}."
            )
        warnings.warn(f"hf_quant: {problem} They are random.", stacklevel=1)

    def load(self, config: HfQuantConfig | None = None, **options: Any) -> Any:
        """Load the model. `config` quantizes a float one, and says only how to load another."""
        if config and self.quantization:
            # Transformers warns that it ignores the other settings, but the user gave none.
            warnings.filterwarnings("ignore", "You passed `quantization_config`")
        if config:
            options["quantization_config"] = config
        try:
            model, loading = self.model_class.from_pretrained(
                self.ref.name,
                dtype=self.dtype,
                output_loading_info=True,
                **self._options,
                **options,
            )
        except SafetensorError as error:
            raise OSError(f"A weights file of {self.name} is damaged: {error}") from error
        self.report_missing(loading["missing_keys"])
        return model

    def tokenizer(self) -> Any:
        return load_tokenizer(self.ref.name, **self._options)

    @property
    def origins(self) -> list[Origin]:
        """The places in which to look for the model's tokenizer."""
        return Origin(self.ref.name, self._options).and_its_top()

    def add_tokenizer(self, config: HfQuantConfig) -> None:
        """Give `config` the tokenizer for its dataset: that of --tokenizer, or the model's own.

        Calibration would otherwise look for it only after the weights are downloaded.
        """
        if config.dataset is None:
            return
        arguments, origins = self.arguments, self.origins
        advice = "--dataset needs a tokenizer; give --tokenizer."
        if "tokenizer" in arguments:
            options = {
                "revision": arguments.tokenizer_revision,
                "subfolder": arguments.tokenizer_subfolder or "",
                "trust_remote_code": arguments.trust_remote_code,
            }
            origins, advice = [Origin(arguments.tokenizer, options)], "Cannot use --tokenizer."
        config.tokenizer = Tokenizers(self.meta_model(), origins, advice).needed_by(config.dataset)
