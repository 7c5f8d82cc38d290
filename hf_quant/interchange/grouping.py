"""Gathering the names that are read or written together."""

from collections.abc import Mapping


def keys_by_value(mapping: Mapping[str, str]) -> dict[str, list[str]]:
    """For each value, the keys that have it, in their order."""
    keys: dict[str, list[str]] = {}
    for key, value in mapping.items():
        keys.setdefault(value, []).append(key)
    return keys
