"""Where a model came from, so that its tokenizer and its card can be read from the same place."""

import inspect
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

DOWNLOAD_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


class Origin(NamedTuple):
    name: str  # A folder or a Hub id.
    options: dict[str, Any]  # With these, any class's `from_pretrained` reads the same files.

    def and_its_top(self) -> list["Origin"]:
        """This origin and then its repository's top, where models may share one tokenizer."""
        top = Origin(self.name, self.options | {"subfolder": ""})
        return [self, top] if self.options.get("subfolder") else [self]


def origin_of(model: nn.Module) -> Origin | None:
    """Where the model was loaded from, or None if it does not say.

    The options are all known only while `from_pretrained` runs. Afterwards only the name is left,
    and in some releases of Transformers the commit.
    """
    name = getattr(model, "name_or_path", None)
    if not name or name == "None":  # That is the name of a model that came from a state dict.
        return None
    commit = getattr(getattr(model, "config", None), "_commit_hash", None)
    options = _loading_options(model) | ({"revision": commit} if commit else {})
    return Origin(name, {key: value for key, value in options.items() if value})


def lasting_origin(model: nn.Module, files: Iterable[str] | None = None) -> Origin | None:
    """An origin to keep with the model. It holds no token, and its revision is a commit or absent.

    `files` are the checkpoint's. The Hub's cache has the commit in their paths.
    """
    origin = origin_of(model)
    if origin is None:
        return None
    name, options = str(origin.name), {"subfolder": origin.options.get("subfolder")}
    if os.path.isdir(name):
        return Origin(os.path.abspath(name), options)
    places = [*(files or ()), origin.options.get("revision")]
    commits = (re.search(r"\b[0-9a-f]{40}\b", str(each)) for each in places)
    return Origin(name, options | {"revision": next((each[0] for each in commits if each), None)})


def _loading_options(model: nn.Module) -> dict[str, Any]:
    """The download options, read from the loader's frame, as it passes a quantizer none."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if frame.f_code.co_name == "from_pretrained" and frame.f_locals.get("model") is model:
            given = frame.f_locals.get("download_kwargs", {})
            options = {name: given.get(name) for name in DOWNLOAD_OPTIONS}
            return options | {"trust_remote_code": frame.f_locals.get("trust_remote_code")}
    return {}
