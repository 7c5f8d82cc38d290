"""The names that Transformers gives to a checkpoint's safetensors files."""

import re
from collections.abc import Collection, Iterable

# Some published checkpoints call their shards model.safetensors-00001-of-00002.safetensors.
_WEIGHTS = re.compile(r"model(?:\.safetensors|\.(.+?))??(?:-\d+-of-\d+)?\.safetensors")
_INDEX = re.compile(r"model\.safetensors\.index(?:\.(.+))?\.json")


def variant_of(name: str) -> str | None:
    """The variant whose weights or index this file is: "" for the default, None for other files."""
    found = _WEIGHTS.fullmatch(name) or _INDEX.fullmatch(name)
    return (found[1] or "") if found else None


def superseded_files(existing: Iterable[str], written: Collection[str]) -> list[str]:
    """The existing files that `written` makes obsolete without overwriting them.

    They must go, since a loader prefers an old model.safetensors to new shards.
    """
    variants = set(map(variant_of, written)) - {None}
    return sorted(name for name in existing if name not in written and variant_of(name) in variants)
