"""Reading a file of texts, in the forms in which people save one."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import charset_normalizer

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
FORMS = 'plain text, or JSON Lines with a "text" field'
UNICODE = ("ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be")
# Offered every code page, the detector often takes Western text for Central European or Baltic.
DETECTED = (*UNICODE, "cp1252")
HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")


def read_texts(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    """Each line of a plain text file, or each record's "text" in JSON Lines or a JSON list.

    Blank ones are left out.
    """
    path = Path(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise ValueError(f"{path} is a table. Save its texts as {FORMS}.")
    content = _read(path, encoding)
    if "\0" in content:
        raise ValueError(f"{path} is not a text file. Give {FORMS}.")
    # Ctrl-Z ends a file from DOS tools, and files that were joined keep their byte-order marks.
    content = re.sub(r"\r+\n?", _line_ends, content.rstrip("\x1a").replace("\ufeff", ""))
    is_json = path.suffix.lower() in JSON_SUFFIXES or _is_json_lines(content)
    found = _json_texts(content, path) if is_json else map(str.rstrip, content.split("\n"))
    texts = [text for text in found if text.strip()]
    if not texts:
        raise ValueError(f"{path} holds no text.")
    return texts


def _line_ends(match: re.Match[str]) -> str:
    """A file that was converted twice has "\\r\\r\\n" for one line end."""
    return "\n" if match[0].endswith("\n") else "\n" * len(match[0])


def _read(path: Path, encoding: str | None) -> str:
    if encoding:
        try:
            return path.read_bytes().decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"Cannot read {path} as {encoding}: {error}.") from None
    example = "--encoding, as in --encoding cp1250"
    # Scraped text may quote a web page's "charset=", which the detector would otherwise believe.
    match = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=list(DETECTED), preemptive_behaviour=False
    ).best()
    if match is None:
        raise ValueError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8, or "
            f"give {example}."
        )
    content = str(match)
    if match.encoding not in UNICODE:
        sample = next((line for line in content.splitlines() if not line.isascii()), "")
        warnings.warn(
            f"hf_quant: {path} is read as Windows-1252: {sample!r:.80}. "
            f"If that is wrong, give {example} or --encoding utf-8.",
            stacklevel=3,
        )
    return content


def _is_json_lines(content: str) -> bool:
    """Whether a file with another suffix, or a pipe, holds records all the same."""
    records = (_record(line) for line in content.split("\n") if line.strip())
    first = next(records, None)
    # Plain text may start with a line such as "{}", so one record without a text is not enough.
    return first is not None and (_text_of(first) is not None or None not in records)


def _record(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except json.JSONDecodeError:
        return None
    return value if isinstance(value, dict) else None


def _json_texts(content: str, path: Path) -> list[str]:
    """Values are taken one after another, so a record may span lines, or be a list of records."""
    decoder, visible = json.JSONDecoder(), re.compile(r"[^\s,]")
    texts, position = [], 0
    while start := visible.search(content, position):
        try:
            value, position = decoder.raw_decode(content, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not JSON at line {error.lineno}: {error.msg}.") from None
        for record in value if isinstance(value, list) else [value]:
            text = _text_of(record)
            if text is None:
                line = content.count("\n", 0, start.start()) + 1
                raise ValueError(f'{path} has no "text" string at line {line}: {record!r:.80}')
            texts.append(text)
    return texts


def _text_of(record: Any) -> str | None:
    if isinstance(record, dict):
        keys = [key for key in record if key.strip().lower() == "text"]
        if not keys:
            return None
        record = record["text" if "text" in keys else keys[0]]
    if record is None:  # Tables export an empty cell as null.
        return ""
    if not isinstance(record, str):
        return None
    # JSON can hold half of an emoji that was cut in two, which no tokenizer accepts.
    return HALF_CHARACTER.sub("\ufffd", record.replace("\r\n", "\n"))
