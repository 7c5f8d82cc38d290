"""The metadata of a model's card: what a quantized model inherits, and where it came from."""

import re
import warnings
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml
from huggingface_hub.repocard import metadata_save

from hf_quant.checkpoint.card import METADATA
from hf_quant.checkpoint.files import CARD
from hf_quant.checkpoint.model_ref import ModelRef

INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
ORIGINAL = ("base_model", "base_model_relation", "base_model_revision", "base_model_subfolder")


def start_card(original: ModelRef, folder: Path) -> None:
    """Write a card's metadata: the original's licence and, if it is on the Hub, its place there."""
    metadata: dict[str, Any] = {"library_name": "transformers", "tags": ["hf_quant"]}
    metadata |= _read_fields(original, INHERITED)
    if original.commit:  # A local path means nothing elsewhere, and may be private.
        values = (original.name, "quantized", original.commit, original.subfolder)
        metadata |= {name: value for name, value in zip(ORIGINAL, values, strict=True) if value}
    metadata_save(folder / CARD, metadata)


def original_in_card(model: ModelRef) -> tuple[str, str | None, str | None] | None:
    """The name, revision and subfolder of the model that this one was quantized from."""
    fields = _read_fields(model, ORIGINAL)
    name, relation, revision, subfolder = (_first(fields.get(each)) for each in ORIGINAL)
    return (name, revision, subfolder) if name and relation == "quantized" else None


def _first(value: Any) -> str | None:
    return (value[0] if isinstance(value, list) else value) if value else None


def _read_fields(model: ModelRef, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of these fields that the card has. One that cannot be read gives a warning."""
    path = model.find(CARD)
    if path is None:
        return {}
    # The fields are nearly always ASCII, so they are right even if the prose's code page is not.
    found = charset_normalizer.from_path(path, preemptive_behaviour=False).best()
    text = str(found or "")
    match = METADATA.match(text)
    if found is None or (not match and re.search(r"^license[ \t]*:", text, re.MULTILINE)):
        warnings.warn(f"Cannot find the metadata in the card of {model}.", stacklevel=1)
    block = match[1] if match else ""
    whole, fields = _parse(block), {}
    for name in names:
        # A mistake in some other field should not cost the licence, so each is also tried alone.
        own_lines = re.search(rf"^{name}[ \t]*:.*(\n[ \t-].*)*", block, re.MULTILINE)
        value = (whole or _parse(own_lines[0] if own_lines else "")).get(name)
        if value and all(isinstance(each, str) for each in _as_list(value)):
            fields[name] = value
        elif value or (own_lines and value is None):
            warnings.warn(f"Cannot read the {name} in the card of {model}.", stacklevel=1)
    return fields


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse(text: str) -> dict[str, Any]:
    """The fields of some YAML, or none if it is malformed."""
    try:
        # This loader makes only strings, lists and dicts, so Norwegian's "no" is not read as False.
        fields = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
