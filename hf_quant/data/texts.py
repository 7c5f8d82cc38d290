"""Reading plain text and JSON files."""

import gzip
import json
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .columns import has_usual_column
from .conversations import is_lone_conversation
from .items import is_list_of_ids

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
UTF_8 = ("ascii", "utf_8")
WIDE = ("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be")
# Offered every code page, the detector often takes Western text for Central European or Baltic.
ENCODINGS = (*UTF_8, *WIDE, "cp1252")
SAMPLE_BYTES = 8192
ADVICE = "save it as UTF-8, or give the command its --encoding, such as cp1250 or utf-8"


def suffix_of(path: Path) -> str:
    """The suffix that says what a file holds, which for "a.JSON.gz" is ".json"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text, with "\\n" for each line end."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
        text = data.decode(encoding) if encoding else _decode(data, path)
    except (EOFError, gzip.BadGzipFile, zlib.error, LookupError, UnicodeError) as error:
        form = encoding if isinstance(error, LookupError | UnicodeError) else "gzip"
        raise ValueError(f"Cannot read {path} as {form}: {error}.") from None
    if "\0" in text:
        raise _not_text(path)
    # Ctrl-Z ends a file from DOS tools, files that were joined keep their byte-order marks, and a
    # file that was converted twice has "\r\r\n" for one line end.
    return re.sub(r"\r\r?\n|\r", "\n", text.rstrip("\x1a").replace("\ufeff", ""))


def _decode(data: bytes, path: Path) -> str:
    # The import is late because the GPU checks run from a checkout, where it may be missing.
    import charset_normalizer

    # The detector would believe a "charset=" that scraped text quotes. And it scores samples for
    # oddness, by which UTF-8 loses if a short sample happens to fall on a run of symbols.
    match = charset_normalizer.from_bytes(
        data,
        steps=1,
        chunk_size=SAMPLE_BYTES,
        cp_isolation=list(ENCODINGS),
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise _not_text(path)
    text = str(match)
    if match.encoding not in UTF_8 and not match.bom and "\0" not in text:
        name = "Windows-1252" if match.encoding == "cp1252" else match.encoding
        sample = next((line for line in text.splitlines() if not line.isascii()), text)
        note = f"{path} is read as {name}: {sample!r:.80}. If that is wrong, {ADVICE}."
        warnings.warn(f"hf_quant: {note}", stacklevel=2)
    return text


def _not_text(path: Path) -> ValueError:
    return ValueError(
        f"{path} is not a text file in a known encoding. Give plain text, JSON, CSV or Parquet. If "
        f"it is text, {ADVICE}."
    )


def read_records(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Each record of a JSON file, or each line of a plain one, with the number of its line."""
    text = read_text(path, encoding)
    if suffix_of(path) in JSON_SUFFIXES or _is_json_lines(text):
        return _json_records(text, path)
    return enumerate(map(str.rstrip, text.split("\n")), 1)


def _is_json_lines(text: str) -> bool:
    """Whether a file with another suffix, or a pipe, holds records all the same."""
    rows = (_row(line[0]) for line in re.finditer(r"\S.*", text))
    first = next(rows, None)
    # Plain text may start with a line such as "{}", so one unknown record is not enough.
    return first is not None and (has_usual_column(first) or None not in rows)


def _row(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except (RecursionError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def _json_records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Values are taken one after another, so a record may span lines, or be a list of records."""
    decoder, visible = json.JSONDecoder(), re.compile(r"[^\s,]")
    line, counted, position = 1, 0, 0
    while start := visible.search(text, position):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not JSON at line {error.lineno}: {error.msg}.") from None
        except RecursionError:
            raise ValueError(f"{path} is nested too deeply at line {line}.") from None
        is_one = not isinstance(value, list) or is_lone_conversation(value) or is_list_of_ids(value)
        yield from ((line, record) for record in ([value] if is_one else value))
