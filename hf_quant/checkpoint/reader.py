"""Finding a checkpoint's safetensors files, and reading their tensors one at a time."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import huggingface_hub
import torch
from huggingface_hub.errors import SafetensorsParsingError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..config.manifest import CheckpointError
from .files import INDEX, WEIGHTS, Location, read_json_object
from .model_ref import ModelRef

DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
}
REQUESTS_AT_ONCE = 8


class Header(NamedTuple):
    """What a file says of one tensor."""

    shape: tuple[int, ...]
    dtype: str  # A key of DTYPES, unless torch has no such type.


@dataclass(frozen=True)
class HubFile:
    """A safetensors file on the Hub, of which only the headers have been fetched."""

    name: str
    headers: dict[str, Header]

    def __str__(self) -> str:
        return self.name


class CheckpointReader:
    """The tensors in some safetensors files, by key. Making one reads only their headers."""

    def __init__(self, files: Iterable[Location | HubFile]) -> None:
        self._headers: dict[str, Header] = {}
        self._file_of: dict[str, Location | HubFile] = {}
        self._handles: dict[str, Any] = {}
        for file in files:
            headers = file.headers if isinstance(file, HubFile) else self._open(file)
            if twice := self._headers.keys() & headers.keys():
                key = min(twice)
                raise CheckpointError(f"{key} is in two shards: {self._file_of[key]} and {file}.")
            self._headers |= headers
            self._file_of |= dict.fromkeys(headers, file)

    def _open(self, path: Location) -> dict[str, Header]:
        try:
            # Mapped pages would stay resident, and a mapped tensor need not be aligned.
            handle = safe_open(path, framework="pt", backend="pread")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is missing or damaged: {error}") from error
        slices = {key: handle.get_slice(key) for key in handle.keys()}  # noqa: SIM118
        self._handles |= dict.fromkeys(slices, handle)
        return {
            key: Header(tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()
        }

    def __contains__(self, key: object) -> bool:
        return key in self._headers

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def __len__(self) -> int:
        return len(self._headers)

    def shape(self, key: str) -> tuple[int, ...]:
        self._require(key)
        return self._headers[key].shape

    def meta_tensor(self, key: str) -> Tensor:
        """A tensor on the meta device with this one's shape and dtype."""
        self._require(key)
        shape, dtype = self._headers[key]
        if dtype not in DTYPES:
            raise CheckpointError(f"{key} is {dtype} in the checkpoint, which cannot be read.")
        return torch.empty(shape, dtype=DTYPES[dtype], device="meta")

    def has_values(self, key: str) -> bool:
        """Whether `read` can give this tensor, which it cannot for one in a `HubFile`."""
        return key in self._handles

    def read(self, key: str) -> Tensor:
        """The tensor, in memory of its own."""
        self._require(key)
        try:
            return self._handles[key].get_tensor(key)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read {key} in {self._file_of[key]}: {error}") from error

    def _require(self, key: str) -> None:
        if key not in self:
            raise CheckpointError(f"The checkpoint lacks {key}.")


def weight_files(model: ModelRef, candidates: Iterable[str] = (WEIGHTS, INDEX)) -> list[str]:
    """The names of a model's safetensors files, or an empty list.

    They are the first candidate that the model has or, if that is an index, the shards that it
    lists. The default is the order in which `from_pretrained` looks.
    """
    name = next(filter(model.has, candidates), None)
    if name is None or not name.endswith(".index.json"):
        return [name] if name else []
    return shard_names(model.fetch([name])[0])


def shard_names(index: Path) -> list[str]:
    """The files that an index lists, all of which lie within its folder."""
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CheckpointError(f"{index} has no weight_map.")
    for name in shards.values():
        if not isinstance(name, str) or PurePath(name).anchor or ".." in PurePath(name).parts:
            raise CheckpointError(f"{index} lists {name!r:.80}, which is not a file in its folder.")
    return sorted(set(shards.values()))


def fetch_headers(model: ModelRef, names: Iterable[str]) -> list[Path | HubFile]:
    """These files, for a `CheckpointReader`, without downloading any weights."""

    def fetch(name: str) -> Path | HubFile:
        if not model.has(name):
            raise model.lacks(name)
        if (model.folder / name).is_file():
            return model.folder / name
        try:
            tensors = huggingface_hub.parse_safetensors_file_metadata(
                model.name, model.in_repository(name), revision=model.commit
            ).tensors
        except SafetensorsParsingError as error:
            raise CheckpointError(f"{name} of {model} is damaged: {error}") from error
        return HubFile(name, {key: Header(tuple(t.shape), t.dtype) for key, t in tensors.items()})

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(fetch, names))
