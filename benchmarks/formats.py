"""Each format's size, loss and speed on real models.

The loss is the mean KL divergence per token from the float32 original, over the first 512-token
windows of a text file. The speed is that of `generate` in bfloat16, beside the bf16 model's.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from models import best_speeds, bits_per_weight, load
from timing import GRANITE, SMOL, machine, print_table

import hf_quant
from hf_quant_kernels.formats import FAMILIES

WINDOW = 512
HELD = 8  # models that take turns at a time, to bound the memory
SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"weights": name} for name in (*FAMILIES, "wf6af16")},
    "int4, nearest": {"weights": "int4", "method": "nearest"},
    "int4, int8 activations": {"weights": "int4", "activations": "int8"},
    "int8, int8 activations": {"weights": "int8", "activations": "int8"},
}


@torch.no_grad()
def log_probabilities(model: Any, window: torch.Tensor) -> torch.Tensor:
    return model(window[None], use_cache=False).logits[0].log_softmax(-1)


def measure(
    name: str, labels: list[str], windows: torch.Tensor, expected: list[torch.Tensor]
) -> list[list[Any]]:
    losses, models = {}, {}
    for label in labels:
        if label == "bf16":
            models[label] = load(name)
            continue
        model = load(
            name, hf_quant.HfQuantConfig(**SETTINGS[label], backend="native"), torch.float32
        )
        total = sum(
            float((theirs.exp() * (theirs - log_probabilities(model, window))).sum())
            for window, theirs in zip(windows, expected, strict=True)
        )
        losses[label], models[label] = total / windows.numel(), model.to(torch.bfloat16)
    return [
        [label, bits_per_weight(models[label]), losses.get(label), *speed]
        for label, speed in best_speeds(models, turns=3).items()
    ]


def formats_table(name: str, text: str, window_count: int, labels: list[str]) -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    if tokens.numel() < window_count * WINDOW:
        raise SystemExit(
            f"The text has {tokens.numel()} tokens; {window_count * WINDOW} are needed."
        )
    windows = tokens[0, : window_count * WINDOW].view(-1, WINDOW)
    original = load(name, dtype=torch.float32)
    expected = [log_probabilities(original, window) for window in windows]
    del original
    labels, table = ["bf16", *labels], []
    for first in range(0, len(labels), HELD):
        table += measure(name, labels[first : first + HELD], windows, expected)
    print_table(Path(name).name, ["Format", "Bits", "KL", "Decode", "Prefill"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file, such as WikiText-2's")
    parser.add_argument("--models", nargs="+", default=[SMOL, GRANITE])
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
