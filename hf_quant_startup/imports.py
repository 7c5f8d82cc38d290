"""Calling a function once a module has been imported, without importing it."""

import sys

TYPE_CHECKING = False  # importing typing would take longer than the rest of the start-up file
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def when_imported(module: str, callback: "Callable[[], None]") -> None:
    """Call `callback` now if `module` has been imported, or else as its import ends."""
    if module in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportWatcher(module, callback))


class _ImportWatcher:
    """An import finder that lets the other finders do the work, and then wraps their loader.

    It stays in `sys.meta_path` for good. Removing it would shift that list under another thread's
    import, which would then skip a finder and fail.
    """

    def __init__(self, module: str, callback: "Callable[[], None]") -> None:
        self._module, self._callback = module, callback
        self._is_waiting, self._is_asking = True, False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != self._module or not self._is_waiting or self._is_asking:
            return None
        # Another package's watcher may ask all the finders in turn, and so come back to this one.
        self._is_asking = True
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            specs = (each.find_spec(name, path, target) for each in finders)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._is_asking = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _WatchedLoader(spec.loader, self._on_import)
        return spec

    def _on_import(self) -> None:
        # The watcher waits until now, because programs also look for a module to see if it exists.
        if self._is_waiting:
            self._is_waiting = False
            self._callback()


class _WatchedLoader:
    def __init__(self, loader: "Any", on_import: "Callable[[], None]") -> None:
        self._loader, self._on_import = loader, on_import

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        spec: Any = module.__spec__
        module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        self._on_import()
