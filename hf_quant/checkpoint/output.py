"""Finding a model's folder, and copying the files that go with its weights."""

import os
import shutil
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from .files import Location, read_json

COMPANIONS = (
    *("*.json", "*.txt", "*.jinja", "*.py"),
    *("*.model", "*.model.v[0-9]*", "*.spm", "*.tiktoken", "*.tokenizer", "*.codes", "vocab.*"),
    *("LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "[Nn]otice*", "COPYING*", "USE_POLICY*"),
)
COMPANION_FOLDERS = ("additional_chat_templates", "*_tokenizer", "*_processor")
# These describe the source's own weights. Beside others, they would mislead a loader.
NOT_COMPANIONS = (
    *("config.json", "*.index.json", "*quant*_config.json"),
    *("adapter_config.json", "trainer_state.json", "params.json"),
)


def local_folder(source: Location, patterns: Iterable[str]) -> Path:
    """`source` if it is a folder; otherwise the Hub's copy of its files that match `patterns`."""
    path = Path(os.path.expanduser(source))
    if os.fspath(source) and path.is_dir():
        return path
    if path.is_file():
        raise NotADirectoryError(f"{source} is a file. Give the model's folder.")
    try:
        found = huggingface_hub.snapshot_download(os.fspath(source), allow_patterns=list(patterns))
    except errors.GatedRepoError:
        raise
    except errors.HFValidationError:
        raise FileNotFoundError(f"There is no folder {os.fspath(source)!r}.") from None
    except (errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{source} is neither a folder nor a model that can be fetched from the Hub."
        ) from error
    return Path(found)


def copy_companions(source: Location, folder: Location) -> None:
    """Copy what goes with a model, from a folder or a Hub id: all but its config and weights.

    Files that `folder` holds already are kept.
    """
    patterns = [*COMPANIONS, *(f"{name}/*" for name in COMPANION_FOLDERS)]
    root = local_folder(source, patterns)
    if modules := _sentence_modules(root):
        root = local_folder(source, [*patterns, *(f"{name}/*" for name in modules)])
    for path in sorted(root.iterdir()):
        if path.name.startswith("."):
            continue
        if path.name in modules or _matches(path, COMPANION_FOLDERS):
            files = [each for each in path.rglob("*") if each.is_file()]
        else:
            is_wanted = _matches(path, COMPANIONS) and not _matches(path, NOT_COMPANIONS)
            files = [path] if is_wanted and path.is_file() else []
        for file in files:
            copy = Path(folder) / file.relative_to(root)
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)


def _matches(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)


def _sentence_modules(root: Path) -> list[str]:
    """The folders of a sentence-transformers model's later stages. Their own weights go along."""
    if not (root / "modules.json").is_file():
        return []
    try:
        return [each["path"] for each in read_json(root / "modules.json") if each["path"]]
    except (KeyError, TypeError):
        raise ValueError(f"{root / 'modules.json'} is not a list of modules with paths.") from None
