"""Reading tables, which pyarrow and `datasets` do. The `data` extra installs both."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .cells import column_key
from .texts import read_text, suffix_of

ROWS_AT_ONCE = 256
# Spreadsheets separate with semicolons where a comma is the decimal mark.
DELIMITERS = ",;\t"
NO_DELIMITER = "\x1f"

Row = dict[str, Any]


def _library(name: str, source: Any) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Reading {source} needs {error.name}: pip install 'hf-quant[data]'"
        ) from error


@contextlib.contextmanager
def _reading(path: Path, form: str) -> Iterator[None]:
    """Add the file's name to pyarrow's errors."""
    pyarrow = _library("pyarrow", path)
    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"Cannot read {path} as {form}: {error}") from error


def _rows(batches: Any) -> Iterator[Row]:
    for batch in batches:
        for first in range(0, len(batch), ROWS_AT_ONCE):
            yield from batch.slice(first, ROWS_AT_ONCE).to_pylist()


def read_csv(path: Path, encoding: str | None, text_columns: Sequence[str]) -> Iterator[Row]:
    """The cells of `text_columns` stay as they are written. The other columns get a type."""
    csv = _library("pyarrow.csv", path)
    text = read_text(path, encoding).lstrip("\n")
    if not text.strip():
        return
    header = text[: text.find("\n")]
    # A file of one column has no delimiter, so its cells may hold commas without quotes.
    delimiter = max(NO_DELIMITER + DELIMITERS, key=header.count)
    if suffix_of(path) == ".tsv":
        delimiter = "\t"
    data = _library("pyarrow", path).py_buffer(f"{text}\n".encode())
    with _reading(path, "a table with a header"):
        # No row may be longer than a block.
        blocks = csv.ReadOptions(block_size=min(data.size + 1, 1 << 30), use_threads=False)
        cells = csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
        table = csv.read_csv(data, blocks, cells)
        keys = set(map(column_key, text_columns))
        typed = [each.name for each in table.schema if each.type != "string"]
        if types := {name: "string" for name in typed if column_key(name) in keys}:
            table = csv.read_csv(data, blocks, cells, csv.ConvertOptions(column_types=types))
        yield from _rows(table.to_batches())


def read_parquet(path: Path) -> Iterator[Row]:
    parquet = _library("pyarrow.parquet", path)
    with open(path, "rb") as file, _reading(path, "Parquet"):
        yield from _rows(parquet.ParquetFile(file).iter_batches(ROWS_AT_ONCE))


def read_arrow(path: Path) -> Iterator[Row]:
    """An Arrow stream, which is what `datasets` keeps in its cache."""
    ipc = _library("pyarrow.ipc", path)
    with open(path, "rb") as file, _reading(path, "an Arrow stream"):
        yield from _rows(ipc.open_stream(file))


def is_saved_data_set(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("state.json", "dataset_dict.json"))


def open_saved_data_set(folder: Path) -> Any:
    """The `Dataset` or `DatasetDict` that `save_to_disk` wrote. Its files are mapped, not read."""
    datasets = _library("datasets", folder)
    with _reading(folder, "a saved data set"):
        return datasets.load_from_disk(str(folder.resolve()))


def arrow_rows(table: Any) -> Iterator[Row]:
    """The rows of any table that offers itself to Arrow, such as pyarrow's own."""
    pyarrow = _library("pyarrow", f"a {type(table).__name__}")
    return _rows(pyarrow.RecordBatchReader.from_stream(table))


def frame_rows(frame: Any) -> Iterator[Row]:
    """The rows of a pandas DataFrame, with None for each empty cell."""
    for first in range(0, len(frame), ROWS_AT_ONCE):
        some = frame.iloc[first : first + ROWS_AT_ONCE]
        yield from some.astype(object).where(some.notna(), None).to_dict("records")
