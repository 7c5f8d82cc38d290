"""Adapting other libraries to quantized models, as late as that can be done."""

import functools
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any

from .patches import MODEL_PATCHES

# The plugin must not import its integrations. Each has an entry point, named after its library.
GROUP = "hf_quant.integrations"


@functools.cache
def activate_integrations() -> None:
    """Patch Transformers now, and each other library once the program has imported it.

    This is called when the first quantized model of a process appears.
    """
    MODEL_PATCHES.apply()
    for entry in entry_points(group=GROUP):
        when_imported(entry.name, functools.partial(_activate, entry))


def _activate(entry: EntryPoint) -> None:
    try:
        entry.load()()
    except Exception as error:  # The program may use this library only on float models.
        warnings.warn(
            f"hf_quant: the {entry.name} integration is off, so do not use {entry.name} on a "
            f"quantized model. {type(error).__name__}: {error}",
            stacklevel=2,
        )


def when_imported(package: str, callback: Callable[[], None]) -> None:
    """Call `callback` now if `package` has been imported, or else as its import ends."""
    if package in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportWatcher(package, callback))


class _ImportWatcher:
    """An import finder that lets the other finders do the work, and then wraps their loader."""

    def __init__(self, package: str, callback: Callable[[], None]) -> None:
        self._package, self._callback = package, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._package:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, self._on_import)
        return spec

    def _on_import(self) -> None:
        # The watcher stays until now, because programs also look for a package to see if it exists.
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._callback()


class _WatchedLoader:
    def __init__(self, loader: Any, on_import: Callable[[], None]) -> None:
        self._loader, self._on_import = loader, on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        self._on_import()
