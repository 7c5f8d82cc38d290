"""The section that a pushed model's card gets: its settings, its size, and how to load it."""

import json
import os
import re
from pathlib import Path
from typing import Any

START, END = "<!-- hf_quant:start -->", "<!-- hf_quant:end -->"
NOT_SETTINGS = ("quant_method", "packed")


def add_to_card(folder: str | os.PathLike[str], repo_id: str) -> None:
    """Put the section in a saved model's README.md, in place of any from an earlier push."""
    root = Path(folder)
    card, config_file = root / "README.md", root / "config.json"
    if not config_file.exists():  # an adapter was saved, not the model
        return
    config = json.loads(config_file.read_text(encoding="utf-8"))
    if "packed" not in config.get("quantization_config", ()):  # it has been dequantized since
        return
    size = sum(path.stat().st_size for path in root.glob("*.safetensors"))
    section = f"{START}\n{_section(config, size, repo_id)}{END}"
    text = card.read_text(encoding="utf-8") if card.exists() else ""
    before, found, rest = text.partition(START)
    if found and END in rest:
        text = before + section + rest.partition(END)[2]
    else:  # at the top, where it is seen, but after the card's metadata
        metadata = re.match(r"\s*---\r?\n.*?\r?\n---[ \t]*(\r?\n|$)", text, re.DOTALL)
        cut = metadata.end() if metadata else 0
        text = f"{text[:cut]}\n{section}\n\n{text[cut:]}"
    card.write_text(text, encoding="utf-8")


def _literal(value: Any) -> str:
    """JSON that cannot close a code fence, or pass for HTML, Jinja or one of our own markers."""
    text = json.dumps(value, indent=2)
    return re.sub(r"[`<>]|\{(?=[{%#])", lambda match: f"\\u{ord(match[0]):04x}", text)


def _section(config: dict[str, Any], size: int, repo_id: str) -> str:
    quantization = config["quantization_config"].items()
    settings = {
        key: value
        for key, value in quantization
        if key not in NOT_SETTINGS and value not in (None, [], {})
    }
    architecture = (config.get("architectures") or [""])[0]
    loader = (
        architecture if architecture.isidentifier() and "auto_map" not in config else "AutoModel"
    )
    return f"""\
## Quantized with hf_quant

The weights take {size / 2**20:,.1f} MiB. They were made with these settings:

```json
{_literal(settings)}
```

Install the `hf-quant` package, and import it before loading:

```python
import hf_quant
from transformers import {loader}

model = {loader}.from_pretrained({_literal(repo_id)}, device_map="auto")
```

Without `import hf_quant`, loading fails with a size mismatch. Do not pass
`ignore_mismatched_sizes=True` to get past that error: the layers would be left random.
"""
