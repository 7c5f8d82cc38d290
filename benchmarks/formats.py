"""Each format's size and loss on real models.

The loss is the mean KL divergence per token from the float32 original, over the first 512-token
windows of a text file.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from models import bits_per_weight, load
from timing import SMOL, machine, print_table

from hf_quant import HfQuantConfig
from hf_quant_cli import evaluation
from hf_quant_cli.text_windows import cut_windows
from hf_quant_kernels.formats import FAMILIES

WINDOW = 512
SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"weights": name} for name in (*FAMILIES, "wf6af16")},
    "int4, int8 activations": {"weights": "int4", "activations": "int8"},
    "int8, int8 activations": {"weights": "int8", "activations": "int8"},
}


def formats_table(name: str, text: str, window_count: int, labels: list[str]) -> None:
    tokenizer, needed = transformers.AutoTokenizer.from_pretrained(name), window_count * WINDOW
    windows = cut_windows(tokenizer, [text], WINDOW, needed)
    if (found := sum(map(len, windows))) < needed:
        raise SystemExit(f"The text has {found} tokens; {needed} are needed.")
    original = load(name, dtype=torch.float32)
    expected = [evaluation.log_probabilities(original, window) for window in windows]
    del original
    rows = []
    for label in labels:
        model = load(name, HfQuantConfig(**SETTINGS[label], backend="native"), torch.float32)
        rows.append(
            [label, bits_per_weight(model), evaluation.compare(expected, model, windows).kl]
        )
    print_table(Path(name).name, ["Format", "Bits", "KL"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file, such as WikiText-2's")
    parser.add_argument("--models", nargs="+", default=[SMOL])
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--windows", type=int, default=8)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    text = arguments.text.read_text(encoding="utf-8-sig")
    for name in arguments.models:
        formats_table(name, text, arguments.windows, arguments.only)


if __name__ == "__main__":
    main()
