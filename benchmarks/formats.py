"""Each format's size, loss and speed on real models.

The loss is the mean KL divergence per token from the float32 original, over the first 512-token
windows of a text file. The speed is that of `generate` in bfloat16, over the bf16 model's.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from models import bits_per_weight, load
from timing import GRANITE, SMOL, machine, print_table
from workloads import Workload, best_speeds, through_generate

from hf_quant import HfQuantConfig
from hf_quant_cli import evaluation
from hf_quant_cli.text_windows import cut_windows
from hf_quant_kernels.formats import FAMILIES

WINDOW = 512
HELD = 8  # formats that take turns with bf16 at a time, to bound the memory
SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"weights": name} for name in (*FAMILIES, "wf6af16")},
    "int4, int8 activations": {"weights": "int4", "activations": "int8"},
    "int8, int8 activations": {"weights": "int8", "activations": "int8"},
}


def measure(
    name: str, labels: list[str], windows: list[torch.Tensor], expected: list[torch.Tensor]
) -> Iterator[list[Any]]:
    losses, models = {}, {"bf16": load(name)}
    for label in labels:
        model = load(name, HfQuantConfig(**SETTINGS[label], backend="native"), torch.float32)
        losses[label] = evaluation.compare(expected, model, windows).kl
        models[label] = model.to(torch.bfloat16)
    rivals = {label: through_generate(model) for label, model in models.items()}
    speeds = best_speeds(rivals, Workload(batch=1, prompt_tokens=256, new_tokens=16), turns=3)
    for label in labels:
        ratios = (ours / theirs for ours, theirs in zip(speeds[label], speeds["bf16"], strict=True))
        yield [label, bits_per_weight(models[label]), losses[label], *ratios]


def formats_table(name: str, text: str, window_count: int, labels: list[str]) -> None:
    tokenizer, needed = transformers.AutoTokenizer.from_pretrained(name), window_count * WINDOW
    windows = cut_windows(tokenizer, [text], WINDOW, needed)
    if (found := sum(map(len, windows))) < needed:
        raise SystemExit(f"The text has {found} tokens; {needed} are needed.")
    original = load(name, dtype=torch.float32)
    expected = [evaluation.log_probabilities(original, window) for window in windows]
    del original
    table: list[list[Any]] = []
    for first in range(0, len(labels), HELD):
        table += measure(name, labels[first : first + HELD], windows, expected)
    print_table(Path(name).name, ["Format", "Bits", "KL", "Decode / bf16", "Prefill / bf16"], table)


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
