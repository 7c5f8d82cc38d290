"""From flags to an `HfQuantConfig`."""

from argparse import Namespace
from pathlib import Path

from hf_quant.config import ARGUMENTS, LOAD_ONLY, HfQuantConfig
from hf_quant.data import take_items


def read_config(arguments: Namespace) -> HfQuantConfig:
    given = {name: value for name, value in vars(arguments).items() if name in ARGUMENTS}
    if "tokenizer" not in given and (arguments.tokenizer_revision or arguments.tokenizer_subfolder):
        raise ValueError("--tokenizer-revision and --tokenizer-subfolder are for --tokenizer.")
    if "dataset" in given:
        columns = tuple(given.get("dataset_column", ()))
        given["dataset"] = take_items(
            Path(given["dataset"]), columns, option="--dataset-column", encoding=arguments.encoding
        )
    elif "dataset_column" in given:
        raise ValueError("--dataset-column is for --dataset.")
    return HfQuantConfig(**given)


def quantizing_flags(arguments: Namespace) -> list[str]:
    """The flags that were given which ask for a model to be quantized."""
    for_any_model = (*LOAD_ONLY, "kv_cache")
    names = (name for name in ARGUMENTS if name in arguments and name not in for_any_model)
    return [f"--{name.replace('_', '-')}" for name in names]
