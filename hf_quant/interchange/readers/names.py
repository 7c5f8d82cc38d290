"""Which layers a tool's lists of names mean, and which it leaves float without saying so."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any

from .base import Layer, refuse

HEAD = re.compile(r"(^|\.)(lm_head|head|embed_out|output|score|classifier)$")
TOWER = re.compile(r"vis(ion|ual)|audio|(^|[._])(vit|projector|merger)([._]|$)")
BLOCK = re.compile(r"\.\d+\.")
EXPERT = re.compile(r"(^|\.)experts\.|\.moe\.(gate|up|down)_proj$")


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

    An entry may have wildcards, or else may leave out the start of a path.
    """

    def __init__(self, where: str, entries: Any) -> None:
        names = require_names(where, entries)
        self._plain = {name for name in names if "*" not in name}
        self._wild = [name for name in names if "*" in name]
        self._any_wild = re.compile("|".join(map(fnmatch.translate, self._wild)))
        self._found: dict[str, str | None] = {"": None}  # Thousands of experts share a parent.

    def __contains__(self, layer: Layer) -> bool:
        return self.entry_of(layer) is not None

    def entry_of(self, layer: Layer) -> str | None:
        """The entry that names the layer, or else the nearest module that holds it."""
        if not self._plain and not self._wild:
            return None
        return self._nearest(layer.name) or self._nearest(layer.own_name)

    def _nearest(self, path: str) -> str | None:
        if path not in self._found:
            self._found[path] = self._naming(path) or self._nearest(path.rpartition(".")[0])
        return self._found[path]

    def _naming(self, path: str) -> str | None:
        words = path.split(".")
        for start in range(len(words)):
            if (ending := ".".join(words[start:])) in self._plain:
                return ending
        if self._wild and self._any_wild.match(path):
            return next(each for each in self._wild if fnmatch.fnmatchcase(path, each))
        return None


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
