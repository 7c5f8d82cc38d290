"""The metadata of a model's card: what a quantized model inherits, and where it came from."""

import re
import warnings
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import metadata_load, metadata_save

from ..config import QUANT_METHOD
from ..host import Origin
from .card import METADATA, add_to_card
from .files import CARD, CONFIG, Location, read_json_object
from .model_ref import ModelRef

LICENCE = ("license", "license_name", "license_link")
INHERITED = (*LICENCE, "language", "pipeline_tag")
ORIGINAL = ("base_model", "base_model_relation", "base_model_revision", "base_model_subfolder")
OWN = {"library_name": "transformers", "tags": [QUANT_METHOD]}


def start_card(original: ModelRef, folder: Path) -> None:
    """Write a card's metadata: the original's licence and, if it is on the Hub, its place there."""
    place = _place(original.name, original.commit, original.subfolder) if original.commit else {}
    metadata_save(folder / CARD, OWN | _read_fields(original, INHERITED) | place)


def _place(name: str, commit: str | None, subfolder: str) -> dict[str, Any]:
    """The fields that name a model on the Hub. A local path is never named: it may be private."""
    values = (name, "quantized", commit, subfolder)
    return {field: value for field, value in zip(ORIGINAL, values, strict=True) if value}


def complete_card(folder: Location, repo_id: str, origin: Origin | None = None) -> None:
    """Give the card of a model that Python is about to push what the command would have written.

    The repository may have had a card already, and what its owner wrote there stays.
    """
    card = Path(folder) / CARD
    if _is_ours(Path(folder) / CONFIG):
        own = (metadata_load(card) if card.exists() else None) or {}
        tags = _as_list(own.get("tags") or [])
        fields = _fields_from(origin) if origin else {}
        if (
            QUANT_METHOD in tags
            and own.get("base_model_relation") == "quantized"
            and "base_model" in fields
        ):
            # An earlier push wrote these fields, and they describe the weights of that push.
            own = {name: value for name, value in own.items() if name not in ORIGINAL}
        for group in (LICENCE, ORIGINAL):
            if group[0] in own:
                fields = {name: value for name, value in fields.items() if name not in group}
        tags += [] if QUANT_METHOD in tags else [QUANT_METHOD]
        metadata_save(card, OWN | fields | own | {"tags": tags})
    add_to_card(folder, repo_id)


def _is_ours(config: Path) -> bool:
    record = read_json_object(config).get("quantization_config") if config.exists() else None
    return isinstance(record, dict) and record.get("quant_method") == QUANT_METHOD


def _fields_from(origin: Origin) -> dict[str, Any]:
    commit, subfolder = (origin.options.get(name) for name in ("revision", "subfolder"))
    try:
        source = ModelRef(origin.name, commit, subfolder)
        if _is_ours(source.fetch([CONFIG])[0]):  # Its card names the float original.
            return _read_fields(source, (*INHERITED, *ORIGINAL))
        place = _place(source.name, commit, source.subfolder) if source.commit else {}
        return _read_fields(source, INHERITED) | place
    except (OSError, ValueError) as error:
        warnings.warn(
            f"hf_quant: the card lacks the licence and the base model, as {origin.name} cannot be "
            f"read: {error}",
            stacklevel=2,
        )
        return {}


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
    # The import is late because the GPU checks run from a checkout, where it may be missing.
    import charset_normalizer

    # The fields are nearly always ASCII, so they are right even if the prose's code page is not.
    found = charset_normalizer.from_path(path, preemptive_behaviour=False).best()
    text = str(found or "")
    match = METADATA.match(text)
    if found is None or (not match and re.search(r"^license[ \t]*:", text, re.MULTILINE)):
        warnings.warn(f"hf_quant: cannot find the metadata in the card of {model}.", stacklevel=1)
    block = match[1] if match else ""
    whole, fields = _parse(block), {}
    for name in names:
        # A mistake in some other field should not cost the licence, so each is also tried alone.
        own_lines = re.search(rf"^{name}[ \t]*:.*(\n[ \t-].*)*", block, re.MULTILINE)
        value = (whole or _parse(own_lines[0] if own_lines else "")).get(name)
        if value and all(isinstance(each, str) for each in _as_list(value)):
            fields[name] = value
        elif value or (own_lines and value is None):
            warnings.warn(f"hf_quant: cannot read the {name} in the card of {model}.", stacklevel=1)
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
