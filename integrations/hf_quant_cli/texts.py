"""Reading a file of texts, in the forms in which people save one."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
FORMS = 'plain text, or JSON Lines with a "text" field'
# Western prose has few letters outside ASCII. With more, the file is in another code page.
MOST_ACCENTED = 0.2


def read_texts(path: str | os.PathLike[str]) -> list[str]:
    """Each line of a plain text file, or each record's "text" in JSON Lines or a JSON list.

    Blank ones are left out.
    """
    path = Path(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise ValueError(f"{path} is a table. Save its texts as {FORMS}.")
    content = _decode(path.read_bytes(), path)
    # Ctrl-Z ends a file from DOS tools, and files that were joined keep their byte-order marks.
    content = re.sub(r"\r+\n?", _line_ends, content.rstrip("\x1a").replace("\ufeff", ""))
    is_json = path.suffix.lower() in JSON_SUFFIXES or _starts_with_record(content)
    found = _json_texts(content, path) if is_json else map(str.rstrip, content.split("\n"))
    texts = [text for text in found if text.strip()]
    if not texts:
        raise ValueError(f"{path} holds no text.")
    return texts


def _line_ends(match: re.Match[str]) -> str:
    return "\n" if match[0].endswith("\n") else "\n" * len(match[0])


def _decode(data: bytes, path: Path) -> str:
    encoding = json.detect_encoding(data)  # by the mark, or else by where the zero bytes lie
    try:
        content = data.decode(encoding)
    except UnicodeDecodeError as error:
        if not (encoding == "utf-8" and _looks_western(data)):
            line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
            raise ValueError(
                f"{path} is not {encoding.upper()} text at line {line}. Save it as UTF-8."
            ) from None
        warnings.warn(
            f"hf_quant: {path} is not UTF-8, so it is read as Windows-1252.", stacklevel=3
        )
        content = data.decode("cp1252")
    if "\0" in content:
        raise ValueError(f"{path} is not a text file. Give {FORMS}.")
    return content


def _looks_western(data: bytes) -> bool:
    is_damaged_utf8 = not data.decode("utf-8", "ignore").isascii()
    is_binary = re.search(rb"[\0\x81\x8d\x8f\x90\x9d]", data)  # not in the code page
    accented = len(data) - len(data.decode("ascii", "ignore"))
    return not (is_damaged_utf8 or is_binary) and accented <= MOST_ACCENTED * len(data)


def _starts_with_record(content: str) -> bool:
    """For JSON Lines under another name, or from a pipe."""
    try:
        return isinstance(json.loads(content.lstrip().partition("\n")[0]), dict)
    except json.JSONDecodeError:
        return False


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
    if record is None:  # how tables export an empty cell
        return ""
    return record.replace("\r\n", "\n") if isinstance(record, str) else None
