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
from hf_quant.checkpoint.model_class import known_model_type, parse_config, saving_class
from hf_quant.checkpoint.model_ref import ModelRef
from hf_quant.config import HfQuantConfig
from hf_quant.host import Origin
from hf_quant.interchange.importing import is_ours
from hf_quant.interchange.readers import reader_for
from hf_quant.interchange.stored_model import StoredModel

from .devices import require_device
from .settings import quantizing_flags


class NamedModel:
    """A model as a command's arguments give it. Making one reads only the model's config.

    Attributes:
        quantization: The settings with which hf_quant saved the model, if it did.
        reader: The reader of a model that another tool has quantized.
        runs_own_code: Whether its class comes with the model, and not from Transformers.
    """

    def __init__(self, ref: ModelRef, arguments: Namespace) -> None:
        self.ref, self.name, self.arguments = ref, str(ref), arguments
        self.dtype = getattr(arguments, "dtype", "auto")
        require_device(getattr(arguments, "device", "auto"))
        self._options = {"trust_remote_code": arguments.trust_remote_code, **ref.loading_options}
        if ref.has("adapter_config.json"):
            raise ValueError(f"{self.name} is an adapter. Merge it into its model first.")
        self.stored = StoredModel(ref)
        self.config: Any = self._read_config()
        settings = self.stored.quantization
        self.is_quantized = bool(settings)
        self.quantization = HfQuantConfig.from_dict(settings) if is_ours(settings) else None
        self.reader = reader_for(self.stored) if settings and not is_ours(settings) else None
        if self.reader:
            self.stored.fill_in_dtype(self.config)
        auto_map = getattr(self.config, "auto_map", None) if arguments.trust_remote_code else None
        self.model_class = self._find_class(auto_map)
        self.runs_own_code = self.model_class.__name__ in (auto_map or ())

    @classmethod
    def of(cls, arguments: Namespace) -> "NamedModel":
        """The command's MODEL."""
        return cls(ModelRef(arguments.model, arguments.revision, arguments.subfolder), arguments)

    def _read_config(self) -> Any:
        config = self.stored.config
        if self.arguments.trust_remote_code and "auto_map" in config:
            return AutoConfig.from_pretrained(self.ref.name, **self._options)
        model_type = known_model_type(config)
        if model_type is None and "auto_map" in config:
            raise ValueError(
                f"{self.name} needs its own code. If you trust it, add --trust-remote-code."
            )
        if model_type == config.get("model_type"):
            return AutoConfig.from_pretrained(self.ref.name, **self._options)
        return parse_config(read_json_object(self.ref.fetch([CONFIG])[0]))

    def _find_class(self, auto_map: Any) -> Any:
        """By default the class that saved the model, which keeps its head whatever its task."""
        name = self.arguments.model_class or (self.config.architectures or [""])[0]
        if auto := auto_class_for_own_code(auto_map, name):
            return getattr(transformers, auto)
        found = getattr(transformers, name, None) if name else None
        if not self.arguments.model_class:
            found = saving_class(self.config) or found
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
        if self.is_quantized:
            raise ValueError(
                f"{self.name} is quantized already. Give its float original with --original."
            )

    def refuse_quantizing_twice(self) -> None:
        flags = quantizing_flags(self.arguments)
        if self.quantization and flags and "requantize" not in self.arguments:
            raise ValueError(
                f"{self.name} is quantized already, so leave out {flags[0]}, or add --requantize "
                "to round it a second time."
            )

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
        """Load the model. `config` is taken as `from_pretrained` takes it."""
        if self.reader:
            config = config or HfQuantConfig()
            self.stored.point_at_weights(self.config)
        if self.reader or self.config.model_type != self.stored.config.get("model_type"):
            options["config"] = self.config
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
