"""Recording the structure of a model, so that a change that fails half way can be undone."""

from typing import Any

from torch import nn


class Snapshot:
    """Each module's class and attributes, and the contents of its dicts, such as its parameters.

    No tensor is copied, so this cannot undo a write into one.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._classes = [(module, type(module)) for module in modules]
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = [
            (held, dict(held))
            for module in modules
            for held in (vars(module), *vars(module).values())
            if isinstance(held, dict)
        ]

    def restore(self) -> None:
        """Put everything back. A second Ctrl-C does not stop this, which takes only a moment."""
        while True:
            try:
                return self._restore()
            except KeyboardInterrupt:
                continue

    def _restore(self) -> None:
        for held, contents in self._dicts:
            if not _is_same(held, contents):  # a model's own dict subclass may refuse writes
                held.clear()
                held.update(contents)
        for module, original in self._classes:
            if type(module) is not original:
                module.__class__ = original


def _is_same(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return list(first) == list(second) and all(first[key] is second[key] for key in second)
