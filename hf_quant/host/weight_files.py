"""The names that Transformers gives to a checkpoint's weights files."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

# Some published checkpoints call their shards model.safetensors-00001-of-00002.safetensors.
_WEIGHTS = re.compile(r"model(?:\.safetensors|\.(.+?))??(?:-\d+-of-\d+)?\.safetensors")
_INDEX = re.compile(r"model\.safetensors\.index(?:\.(.+))?\.json")
_PICKLES = re.compile(r"pytorch_model(?:\.(.+?))??(?:-\d+-of-\d+)?\.bin")


def variant_of(name: str) -> str | None:
    """The variant whose weights or index this file is: "" for the default, None for other files."""
    found = _WEIGHTS.fullmatch(name) or _INDEX.fullmatch(name)
    return (found[1] or "") if found else None


def weights_by_variant(folder: Path) -> dict[str, list[Path]]:
    """The files of each variant in a folder, as safetensors or as pickles."""
    variants: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        pickled = _PICKLES.fullmatch(path.name)
        variant = (pickled[1] or "") if pickled else variant_of(path.name)
        if variant is not None:
            variants.setdefault(variant, []).append(path)
    return variants


def superseded_files(existing: Iterable[str], written: Collection[str]) -> list[str]:
    """The existing files that `written` makes obsolete without overwriting them.

    They must go, since a loader prefers an old model.safetensors to new shards.
    """
    variants = set(map(variant_of, written)) - {None}
    return sorted(name for name in existing if name not in written and variant_of(name) in variants)
