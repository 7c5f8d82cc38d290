"""From flags to an `HfQuantConfig`."""

from argparse import Namespace

from hf_quant.config import ARGUMENTS, LOAD_ONLY, HfQuantConfig
from hf_quant.config.dataset import take_items

from .texts import read_texts


def read_config(arguments: Namespace) -> HfQuantConfig:
    given = {name: value for name, value in vars(arguments).items() if name in ARGUMENTS}
    if "tokenizer" not in given and (arguments.tokenizer_revision or arguments.tokenizer_subfolder):
        raise ValueError("--tokenizer-revision and --tokenizer-subfolder are for --tokenizer.")
    if "dataset" in given:
        # The lines are joined into one text, as each alone would be too short a window.
        given["dataset"] = "\n".join(take_items(read_texts(given["dataset"], arguments.encoding)))
    return HfQuantConfig(**given)


def quantizing_flags(arguments: Namespace) -> list[str]:
    """The flags that were given which ask for a model to be quantized."""
    for_any_model = (*LOAD_ONLY, "kv_cache")
    names = (name for name in ARGUMENTS if name in arguments and name not in for_any_model)
    return [f"--{name.replace('_', '-')}" for name in names]
