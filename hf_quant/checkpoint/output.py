"""Writing a checkpoint's folder: all of it or nothing, a shard at a time, with its other files."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import errors
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

Location = str | os.PathLike[str]

SHARD_BYTES = 1 << 30
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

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
# File systems and file browsers leave these in a folder that its owner would call empty.
LITTER = ("lost+found", ".DS_Store", "._*", "Thumbs.db", "desktop.ini")


@contextlib.contextmanager
def new_folder(out: Location) -> Iterator[Path]:
    """Yield a temporary folder, whose files become `out` if the block raises nothing.

    `out` must be absent or an empty folder; anything else raises `FileExistsError`.
    """
    if not os.fspath(out):
        raise ValueError("The output folder's name is empty.")
    target = Path(os.path.realpath(os.path.expanduser(out)))
    # The nearest folder that exists is on the target's disk, so a rename can finish the job. It is
    # the target itself if that exists, which may be a mount point or a shell's working folder.
    home = next(path for path in (target, *target.parents) if os.path.lexists(path))
    if not home.is_dir():
        raise FileExistsError(f"Cannot write to {out}: {home} exists, and is not a folder.")
    _require_empty(target, out)
    staging = home / f".hf-quant-unfinished-{uuid.uuid4().hex[:8]}"
    try:
        try:
            staging.mkdir()
        except OSError as error:
            raise type(error)(f"Cannot write to {out}: {error.strerror} in {home}.") from None
        yield staging
        _require_empty(target, out, but=staging)
        if target.exists():
            _move_contents(staging, target)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _require_empty(target: Path, out: Location, but: Path | None = None) -> None:
    paths = sorted(target.iterdir()) if target.exists() else []
    if found := [path for path in paths if path != but and not _matches(path, LITTER)]:
        raise FileExistsError(
            f"{out} is not empty: it holds {found[0].name}. Choose a new or an empty folder."
        )


def _move_contents(staging: Path, target: Path) -> None:
    # The config goes last: without it, nothing takes the folder for a model.
    names = sorted(os.listdir(staging), key="config.json".__eq__)
    try:
        for name in names:
            (staging / name).rename(target / name)
    except BaseException:
        for name in set(names) - set(os.listdir(staging)):
            (target / name).rename(staging / name)
        raise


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


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # given bytes, it detects a BOM and UTF-16
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_tensors(
    folder: Location, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int = SHARD_BYTES
) -> int:
    """Write named tensors as they come, holding one shard at most. Returns their bytes.

    The result is model.safetensors or, past `shard_bytes`, numbered shards and their index.
    """
    root, shard_of, total = Path(folder), {}, 0
    shard: dict[str, Tensor] = {}
    count = held = 0
    for name, tensor in tensors:
        if name in shard_of:
            raise ValueError(f"Two tensors are named {name}.")
        if shard and held + tensor.nbytes > shard_bytes:
            _write_shard(shard, root / f"{count}.shard")
            shard, held, count = {}, 0, count + 1
        # A copy, as safetensors refuses views and shared memory, and a view holds all of its base.
        shard[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        shard_of[name] = count
        held, total = held + tensor.nbytes, total + tensor.nbytes
    _write_shard(shard, root / (f"{count}.shard" if count else WEIGHTS))
    if count:
        files = [
            f"model-{index + 1:05}-of-{count + 1:05}.safetensors" for index in range(count + 1)
        ]
        for index, file in enumerate(files):
            (root / f"{index}.shard").rename(root / file)
        weight_map = {name: files[index] for name, index in sorted(shard_of.items())}
        write_json(root / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total


def _write_shard(shard: dict[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(shard, path, metadata={"format": "pt"})
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(f"Cannot write the weights: {error}") from None
    # It writes through a temporary file, which only its owner may read.
    with contextlib.suppress(OSError):  # some file systems have no modes
        path.chmod(mode)
