"""From whatever holds the data, a path or an object, to its records."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from . import tables, texts
from .columns import listed
from .conversations import is_lone_conversation
from .items import is_list_of_ids

SPREADSHEETS = (".xlsx", ".xls", ".ods")
SUFFIXES = (".txt", *texts.JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".arrow", *SPREADSHEETS)
LONGEST_NAME = 255
# The Hub names a shard like train-00000-of-00004.parquet, and keeps all splits in one folder.
HUB_SHARD = re.compile(r"[^-]+-\d+-of-\d+")

# A record comes with the words that tell the user where it is.
Records = Iterator[tuple[str, Any]]


def path_of(data: Any) -> Path | None:
    """The path that `data` is. A string is one if it exists, or if it can only be a file's name."""
    if isinstance(data, str) and data.strip() and "\n" not in data:
        is_name = len(data) <= LONGEST_NAME and texts.suffix_of(Path(data)) in SUFFIXES
        if is_name or os.path.exists(os.path.expanduser(data)):
            data = Path(data)
    return Path(os.path.expanduser(data)) if isinstance(data, os.PathLike) else None


def file_records(
    path: Path, encoding: str | None, splits: Sequence[str], text_columns: Sequence[str]
) -> Records:
    suffix = texts.suffix_of(path)
    if path.is_dir():
        return _folder_records(path, splits)
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {str(path)!r}.")
    if suffix in SPREADSHEETS:
        raise ValueError(f"{path} is a spreadsheet. Save it as CSV.")
    if suffix in (".csv", ".tsv"):
        return _numbered(path, tables.read_csv(path, encoding, text_columns))
    if suffix == ".parquet":
        return _numbered(path, tables.read_parquet(path))
    if suffix == ".arrow":
        return _numbered(path, tables.read_arrow(path))
    return ((f"{path} at line {line}", each) for line, each in texts.read_records(path, encoding))


def _numbered(path: Path, rows: Iterable[Any]) -> Records:
    return ((f"{path} at row {number}", row) for number, row in enumerate(rows, 1))


def _folder_records(folder: Path, splits: Sequence[str]) -> Records:
    if tables.is_saved_data_set(folder):
        return _numbered(folder, _one_split(tables.open_saved_data_set(folder), splits, folder))
    shards = sorted(folder.glob("[!._]*.parquet"))
    if not shards:
        raise ValueError(
            f"The folder {folder} holds neither a saved data set nor Parquet files. Name a file."
        )
    by_split: dict[str, list[Path]] = {}
    for shard in shards:
        by_split.setdefault(shard.stem.partition("-")[0], []).append(shard)
    is_from_hub = all(HUB_SHARD.match(shard.name) for shard in shards)
    if is_from_hub or any(name in by_split for name in splits):
        shards = _pick_split(by_split, splits, folder)
    return (each for shard in shards for each in _numbered(shard, tables.read_parquet(shard)))


def object_records(data: Any, splits: Sequence[str]) -> Records:
    data = _one_split(data, splits, "dataset")
    if _is_instance(data, "pandas", "DataFrame"):
        data = tables.frame_rows(data)
    elif _is_instance(data, "pandas", "Series"):
        data = data.astype(object).where(data.notna(), None)
    elif hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        data = tables.arrow_rows(data)
    elif _is_one_record(data):
        data = [data]
    elif isinstance(data, list | tuple) and data and all(map(_is_data_file, data)):
        raise ValueError(
            f"dataset is a list of files, such as {str(data[0])!r}. Give one path, or read them "
            "with datasets.load_dataset."
        )
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(
            f"dataset takes texts or batches, conversations, a table or a path, not {data!r:.80}."
        )
    return ((f"dataset[{index}]", record) for index, record in enumerate(data))


def _is_data_file(value: Any) -> bool:
    path = path_of(value)
    return path is not None and texts.suffix_of(path) in SUFFIXES and os.path.isfile(path)


def _is_one_record(data: Any) -> bool:
    if _is_instance(data, "numpy", "ndarray"):
        return data.dtype.kind in "iuf"
    is_ids = is_list_of_ids(data) and len(data) > 1
    return is_ids or isinstance(data, str | Mapping | Tensor) or is_lone_conversation(data)


def _is_instance(value: Any, library: str, *classes: str) -> bool:
    """`isinstance` without an import: a library that is not imported has not made `value`."""
    module = sys.modules.get(library)
    return isinstance(value, tuple(filter(None, (getattr(module, each, None) for each in classes))))


def _one_split(data: Any, splits: Sequence[str], name: Any) -> Any:
    has_splits = _is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict")
    return _pick_split(data, splits, name) if has_splits else data


def _pick_split(data: Mapping[str, Any], splits: Sequence[str], name: Any) -> Any:
    if len(data) == 1:
        return next(iter(data.values()))
    chosen = next((split for split in splits if split in data), None)
    if chosen is None:
        raise ValueError(f"{name} has the splits {listed(data)}. Give one of them.")
    note = f"{name} has the splits {listed(data)}, and only {chosen!r} is read."
    warnings.warn(f"hf_quant: {note}", stacklevel=2)
    return data[chosen]
