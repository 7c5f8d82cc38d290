"""Which layers a tool's lists of names mean, and which it leaves float without saying so."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any

from .base import Layer, refuse

HEAD = re.compile(r"(^|\.)(lm_head|head|embed_out|output|score|classifier)$")
TOWER = re.compile(r"vis(ion|ual)|audio|(^|[._])(vit|projector|merger)([._]|$)")
BLOCK = re.compile(r"\.\d+\.")
EXPERT = re.compile(r"(^|\.)experts\.")


def is_head(layer: Layer) -> bool:
    return not BLOCK.search(layer.own_name) and bool(HEAD.search(layer.own_name))


def is_in_tower(layer: Layer) -> bool:
    """Whether it belongs to an encoder of images or sound, or to its projector."""
    return any(TOWER.search(name) for name in layer.names)


def is_in_decoder(layer: Layer) -> bool:
    """Whether it is in a block of the language model. Most tools quantize nothing else."""
    return bool(BLOCK.search(layer.own_name)) and not is_in_tower(layer)


def is_expert(layer: Layer) -> bool:
    return any(EXPERT.search(name) for name in layer.names)


class Modules:
    """A list of modules, each with all that is in it.

    An entry may have wildcards, and may leave out the start of a path.
    """

    def __init__(self, where: str, entries: Any) -> None:
        names = require_names(where, entries)
        self.plain = {name for name in names if "*" not in name}
        wild = [fnmatch.translate(name) for name in names if "*" in name]
        self.wild = re.compile("|".join(wild)) if wild else None

    def __contains__(self, layer: Layer) -> bool:
        for name in set(layer.names):
            words = name.split(".")
            for end in range(1, len(words) + 1):
                if any(".".join(words[start:end]) in self.plain for start in range(end)):
                    return True
                if self.wild and self.wild.match(".".join(words[:end])):
                    return True
        return False


def require_names(where: str, entries: Any) -> list[str]:
    entries = [entries] if isinstance(entries, str) else entries or []
    if not isinstance(entries, list | tuple) or not all(isinstance(each, str) for each in entries):
        refuse(f"{where} = {entries!r:.80}", "it is not a list of names")
    return list(entries)


def compile_pattern(where: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        refuse(f"{pattern!r:.80} in {where}", f"it is not a regular expression ({error})")


def matches(patterns: Iterable[re.Pattern[str]], layer: Layer) -> bool:
    return any(pattern.match(name) for pattern in patterns for name in layer.names)
