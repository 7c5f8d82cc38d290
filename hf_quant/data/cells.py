"""Turning a table's cells into Python's own values, from arrays or from lists in strings."""

import ast
import json
import re
from typing import Any

from .conversations import is_conversation

# A CSV file, and many a Parquet one, has each list written out as a string.
LIST_COLUMNS = re.compile(r"(.*_)?ids|tokens|attention_mask|labels|tools|messages|conversations?")
WRITTEN_LIST = re.compile(r"\s*\[\s*(\{|-?\d+[\s,])")
WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']\s*:""", re.DOTALL)


def column_key(name: Any) -> str:
    """A column's name, without the capitals and spaces that a spreadsheet may give it."""
    return str(name).strip().lower()


def plain_cell(name: Any, value: Any) -> Any:
    """A cell in Python's own lists and dicts, apart from arrays of numbers."""
    value = without_object_arrays(value)
    if isinstance(value, list) and any(isinstance(each, str) for each in value):
        return [_parsed_cell(name, each) for each in value]
    return _parsed_cell(name, value)


def without_object_arrays(value: Any) -> Any:
    """Turn arrays of objects into lists. pandas reads a Parquet file's lists as such arrays."""
    if getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: without_object_arrays(each) for key, each in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [without_object_arrays(each) for each in value]
    return value


def is_unread_list(name: Any, value: Any) -> bool:
    """Whether a plain cell spells a list that cannot be parsed, as NumPy prints an array."""
    if not isinstance(value, str):
        return False
    is_list = _holds_lists(name) and WRITTEN_LIST.match(value)
    return bool(is_list or _spells_messages(name, value)) and _parsed(value) is value


def _holds_lists(name: Any) -> bool:
    return bool(LIST_COLUMNS.fullmatch(column_key(name)))


def _spells_messages(name: Any, text: str) -> bool:
    """Any column may hold a conversation, except the one whose name says that it holds text."""
    return bool(WRITTEN_MESSAGES.match(text)) and column_key(name) != "text"


def _parsed_cell(name: Any, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if _holds_lists(name) and value.lstrip().startswith(("[", "{")):
        return _parsed(value)
    is_chat = _spells_messages(name, value) and is_conversation(parsed := _parsed(value))
    return parsed if is_chat else value


def _parsed(text: str) -> Any:
    """What a string spells in JSON, or in Python, as pandas writes a list into a CSV file."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            continue
    return text
