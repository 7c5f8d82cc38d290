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
from size_and_loss import WINDOW, WINDOWS, Loss, first_windows
from timing import SMOL, machine, print_table

from hf_quant import HfQuantConfig
from hf_quant_kernels.formats import FAMILIES

SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"weights": name} for name in (*FAMILIES, "wf6af16")},
    "int4, int8 activations": {"weights": "int4", "activations": "int8"},
    "int8, int8 activations": {"weights": "int8", "activations": "int8"},
}


def formats_table(name: str, text: Path, window_count: int, labels: list[str]) -> None:
    windows, needed = first_windows(name, text, window_count), window_count * WINDOW
    if (found := sum(map(len, windows))) < needed:
        raise SystemExit(f"The text has {found} tokens; {needed} are needed.")
    loss, rows = Loss(name, windows), []
    for label in labels:
        model = load(name, HfQuantConfig(**SETTINGS[label], backend="native"), torch.float32)
        rows.append([label, bits_per_weight(model), loss.of_float32(model)])
    print_table(Path(name).name, ["Format", "Bits", "KL"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file, such as WikiText-2's")
    parser.add_argument("--models", nargs="+", default=[SMOL])
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--windows", type=int, default=WINDOWS)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    for name in arguments.models:
        formats_table(name, arguments.text, arguments.windows, arguments.only)


if __name__ == "__main__":
    main()
