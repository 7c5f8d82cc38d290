"""Which of Transformers' classes a checkpoint's config means."""

import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from .files import CONFIG, write_json

# These are published under a model type of their own, but are another type's architecture.
SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
GENERATING_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
GENERATING_TABLES = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
)


def known_model_type(config: dict[str, Any]) -> str | None:
    """The model type under which Transformers has this config's architecture, if it does."""
    given = str(config.get("model_type"))
    return given if given in transformers.CONFIG_MAPPING else SAME_ARCHITECTURE.get(given)


def parse_config(config: dict[str, Any]) -> PreTrainedConfig:
    """The config object for a config's JSON. Remote code is never run."""
    model_type = known_model_type(config)
    if model_type is None:
        raise ValueError(
            f"Transformers {transformers.__version__} has no model type "
            f"{config.get('model_type')!r:.80}, and remote code is not run here."
        )
    # Go through a file, because only `from_pretrained` restores the encoded Infinity and NaN.
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder) / CONFIG, config | {"model_type": model_type})
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def saving_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class whose weights a checkpoint holds, if Transformers has it.

    A model that came with its own code often names a class that Transformers has since taken up
    under another name. If that class generates, so does the one that is found for the model type.
    """
    name = str((config.architectures or [""])[0])
    named = getattr(transformers, name, None) if name else None
    if isinstance(named, type) and issubclass(named, PreTrainedModel):
        return named
    if not name.endswith(GENERATING_ENDINGS):
        return None
    tables = (getattr(transformers, table) for table in GENERATING_TABLES)
    return next((table[type(config)] for table in tables if type(config) in table), None)
