"""The section that a pushed model's card gets: its settings, its size, and how to load it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from .files import CARD, CONFIG, Location, read_json

START, END = "<!-- hf_quant:start -->", "<!-- hf_quant:end -->"
METADATA = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|$)", re.DOTALL)
NOT_SETTINGS = ("quant_method", "packed")


def add_to_card(folder: Location, repo_id: str, ran_own_code: bool = False) -> None:
    """Put the section in a saved model's README.md, in place of any from an earlier push.

    `ran_own_code` says that the model's class came with it, even if Transformers has its name too.
    """
    root = Path(folder)
    if not (root / CONFIG).exists():  # An adapter was saved, and not the model.
        return
    config = read_json(root / CONFIG)
    if "packed" not in config.get("quantization_config", ()):  # The model was dequantized.
        return
    size = sum(path.stat().st_size for path in root.glob("*.safetensors"))
    section = f"{START}\n{_section(config, size, repo_id, ran_own_code)}{END}"
    card = root / CARD
    # With surrogateescape, any bytes that are not UTF-8 are written back as they were.
    text = card.read_text("utf-8", "surrogateescape") if card.exists() else ""
    metadata = match[0] if (match := METADATA.match(text)) else ""
    body = text.removeprefix(metadata)
    before, found, rest = body.partition(START)
    if found and END in rest:
        body = before + section + rest.partition(END)[2]
    else:
        body = f"\n{section}\n\n{body}"
    card.write_text(metadata + body, "utf-8", "surrogateescape")


def auto_class_for_own_code(auto_map: Any, architecture: str) -> str | None:
    """The Auto class that a config's `auto_map` sends to the model's own class of this name."""
    for auto, target in auto_map.items() if isinstance(auto_map, Mapping) else ():
        is_model_class = auto.startswith("AutoModel") and hasattr(transformers, auto)
        if is_model_class and str(target).endswith(f".{architecture}"):
            return auto
    return None


def _loader(config: dict[str, Any], ran_own_code: bool) -> tuple[str, str]:
    """The class that loads the model with its head, and any argument that it needs."""
    architecture = (config.get("architectures") or [""])[0]
    is_built_in = config.get("model_type") in transformers.CONFIG_MAPPING and hasattr(
        transformers, architecture
    )
    auto = auto_class_for_own_code(config.get("auto_map"), architecture)
    if auto and (ran_own_code or not is_built_in):
        return auto, ", trust_remote_code=True"
    return architecture if is_built_in else "AutoModel", ""


def _literal(value: Any) -> str:
    """JSON that cannot close a code fence, or pass for HTML, Jinja, `START` or `END`."""
    text = json.dumps(value, indent=2)
    return re.sub(r"[`<>]|\{(?=[{%#])", lambda match: f"\\u{ord(match[0]):04x}", text)


def _section(config: dict[str, Any], size: int, repo_id: str, ran_own_code: bool) -> str:
    quantization = config["quantization_config"].items()
    settings = {
        key: value
        for key, value in quantization
        if key not in NOT_SETTINGS and value not in (None, [], {})
    }
    loader, options = _loader(config, ran_own_code)
    version = settings.get("format_version", 1)
    release = f" in a release that reads format version {version}" if version > 1 else ""
    return f"""\
## Quantized with hf_quant

The weights take {size / 2**20:,.1f} MiB. They were made with these settings:

```json
{_literal(settings)}
```

Install the `hf-quant` package{release}, and load the model as usual:

```python
import hf_quant  # optional, except with hf-quant 0.1
from transformers import {loader}

model = {loader}.from_pretrained({_literal(repo_id)}, device_map="auto"{options})
```

Without the package, loading fails with a size mismatch. Do not pass
`ignore_mismatched_sizes=True` to get past that error: the layers would be left random.
"""
