"""A model's companion files: its tokenizer, processor, licence and own code."""

import glob
import shutil
import warnings
from pathlib import Path

from .files import name_matches, read_json
from .model_ref import ModelRef

COMPANIONS = (
    *("*.json", "*.txt", "*.jinja", "*.py"),
    *("*.model", "*.model.v[0-9]*", "*.spm", "*.tiktoken", "*.tokenizer", "*.codes", "vocab.*"),
    *("LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "[Nn]otice*", "COPYING*", "USE_POLICY*"),
)
COMPANION_FOLDERS = ("additional_chat_templates", "*_tokenizer", "*_processor")
# These describe the model's present weights. Beside other weights, they would mislead a loader.
NOT_COMPANIONS = (
    *("config.json", "*.index.json", "*quant*_config.json"),
    *("adapter_config.json", "trainer_state.json", "params.json"),
)


def copy_companions(model: ModelRef, folder: Path) -> None:
    """Copy what goes with a model's weights into `folder`.

    Call this before the long work, as it may have to download.
    """
    names = model.list_files([*COMPANION_FOLDERS, *map(glob.escape, _sentence_modules(model))])
    names = [name for name in names if _is_companion(name)]
    for name, path in zip(names, model.fetch(names), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    if model.hub_error:
        warnings.warn(
            f"hf_quant: only the cached files of {model} are copied, so its tokenizer or licence "
            f"may be missing. The Hub cannot be reached: {model.hub_error}",
            stacklevel=3,
        )


def _is_companion(name: str) -> bool:
    if name.startswith("."):
        return False
    is_in_companion_folder = "/" in name
    return is_in_companion_folder or (
        name_matches(name, COMPANIONS) and not name_matches(name, NOT_COMPANIONS)
    )


def _sentence_modules(model: ModelRef) -> list[str]:
    """The folders of a sentence-transformers model's later stages, which are copied whole."""
    path = model.find("modules.json")
    try:
        return [str(each["path"]) for each in read_json(path) if each["path"]] if path else []
    except (KeyError, TypeError):
        raise ValueError(f"{path} is not a list of modules with paths.") from None
