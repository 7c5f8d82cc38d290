"""Telling that many dicts are unchanged without looking inside them, as `torch.compile` does.

Up to Python 3.11, PyTorch reads a number that each dict holds. From 3.12 it watches the dicts, and
keeps their numbers in one map. It never gives a number out twice, and drops it with its dict.
"""

import pkgutil
import sys
import sysconfig
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

_USES_WATCHER = sys.version_info >= (3, 12)


def _version_function() -> Callable[[Any], int] | None:
    """PyTorch's number for a dict's state, if it follows each way of changing an object's dict."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None  # only the GIL is sure to guard the map
    try:
        version = pkgutil.resolve_name("torch._C._dynamo.guards:dict_version")
    except (ImportError, AttributeError):
        return None

    class Small:
        """Its attributes lie inside the object, where Python 3.13.0 tells no watcher of them."""

    return version if all(_follows(version, each) for each in (nn.Identity(), Small())) else None


def _follows(version: Callable[[Any], int], owner: Any) -> bool:
    owner.training = True
    table = vars(owner)
    seen = {version(table)}
    changes: list[Callable[[], Any]] = [
        lambda: setattr(owner, "training", False),
        lambda: setattr(owner, "new", 0),
        lambda: delattr(owner, "new"),
        lambda: table.update(new=0),
        lambda: table.pop("new"),
        table.clear,
    ]
    for change in changes:
        change()
        seen.add(version(table))
    return len(seen) > len(changes)


_version = _version_function()


def dict_versions(tables: Collection[dict[str, Any]]) -> object:
    """A value that equals an earlier one only if none of the dicts has been written to since."""
    if _version is None:
        return object()
    # PyTorch's watcher ignores an `update` that fills an empty dict, which is how Transformers
    # registers a function. That can only add entries, so their count shows it.
    return list(map(_version, tables)), sum(map(len, tables)) if _USES_WATCHER else 0
