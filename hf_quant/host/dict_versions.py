"""Telling that many dicts are unchanged without looking inside them, as `torch.compile` does."""

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn


def _version_function() -> Callable[[Any], int] | None:
    """PyTorch's number for a dict's state, if it follows each way of changing a module's dict."""
    try:
        version = pkgutil.resolve_name("torch._C._dynamo.guards:dict_version")
    except (ImportError, AttributeError):
        return None
    module = nn.Identity()
    table = vars(module)
    seen = {version(table)}
    changes: list[Callable[[], Any]] = [
        lambda: setattr(module, "training", False),
        lambda: setattr(module, "new", 0),
        lambda: delattr(module, "new"),
        lambda: table.update(new=0),
        lambda: table.pop("new"),
    ]
    for change in changes:
        change()
        seen.add(version(table))
    return version if len(seen) > len(changes) else None


_version = _version_function()


def dict_versions(tables: Iterable[dict[str, Any]]) -> object:
    """A value that equals an earlier one only if none of the dicts has been written to since."""
    return list(map(_version, tables)) if _version else object()
