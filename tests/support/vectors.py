"""Outputs of outside implementations. data/vectors/README.md says where each file comes from."""

import json
from pathlib import Path

from safetensors import safe_open

FOLDER = Path(__file__).parents[1] / "data" / "vectors"


def _open(name):
    return safe_open(FOLDER / f"{name}.safetensors", "pt")


def metadata(name, key):
    """One of a file's JSON entries: "cases", "errors" or "config.json"."""
    with _open(name) as file:
        return json.loads(file.metadata()[key])


def load(name):
    """A file's cases, in order. Each is one dict of its "id", its arguments and its tensors."""
    cases = {key: {"id": key, **case} for key, case in metadata(name, "cases").items()}
    with _open(name) as file:
        keys = file.keys()
        for key in keys:
            case, tensor = key.split(".", 1)
            cases[case][tensor] = file.get_tensor(key)
    return list(cases.values())
