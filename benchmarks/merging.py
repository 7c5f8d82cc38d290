"""What each way of merging a LoRA keeps of its training.

One adapter is trained on the quantized model and one on the float original, both on Python's
reference manual. The loss is measured in float32, on windows of it that neither has seen.
"""

import argparse
import copy
import random
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from timing import SMOL
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_quant
from hf_quant_cli.text_windows import cut_windows

WINDOW, STEPS, HELD_OUT = 128, 60, 24


def train(base: Any, windows: list[torch.Tensor], folder: str) -> None:
    torch.manual_seed(0)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(copy.deepcopy(base), lora)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-4)
    for window in windows:
        model(input_ids=window[None], labels=window[None], use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--weights", default="int4", help="the format (default: int4)")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    # Several topics repeat whole passages of others, which must not be both seen and held out.
    passages = dict.fromkeys(each for text in topics.values() for each in text.split("\n\n"))
    windows = cut_windows(tokenizer, passages, WINDOW, 400 * WINDOW)
    random.Random(0).shuffle(windows)

    def quantized(model: Any) -> Any:
        return hf_quant.quantize(model, hf_quant.HfQuantConfig(arguments.weights))

    @torch.no_grad()
    def show(label: str, model: Any) -> None:
        losses = [model(each[None], labels=each[None]).loss for each in windows[:HELD_OUT]]
        print(f"{torch.stack(losses).mean().exp():8.2f}  {label}", flush=True)

    original = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    bases = {"float": original, "quantized": quantized(copy.deepcopy(original))}
    print("Held-out perplexity")
    for name, base in bases.items():
        show(f"{name}, without an adapter", base)
    for trained_on, base in bases.items():
        print(f"With an adapter that was trained on the {trained_on} model")
        with tempfile.TemporaryDirectory() as folder:
            train(base, windows[HELD_OUT : HELD_OUT + STEPS], folder)
            for name, each in bases.items():
                merged = PeftModel.from_pretrained(copy.deepcopy(each), folder).merge_and_unload()
                show(f"merged into the {name} model, and left float", merged)
                show(f"merged into the {name} model, and then quantized", quantized(merged))


if __name__ == "__main__":
    main()
