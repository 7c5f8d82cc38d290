"""Fine-tune a quantized MoE with LoRA on its experts; print the loss and memory beside bf16's.

The task is to turn an order for fruit into one line of a made-up format. Each model trains in a new
process, so that neither inherits the other's memory.
"""

import argparse
import multiprocessing
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_quant
from hf_quant_cli.wide_products import quick_products

NAMES = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana"]
FRUITS = ["apples", "figs", "lemons", "mangoes", "pears", "plums"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
HELD_OUT = 4


def batch(tokenizer: Any, orders: list[tuple[str, int, str, str]], device: torch.device) -> Any:
    """Only the answers count towards the loss."""
    prompts = [f"{name} wants {count} {fruit} on {day}.\n" for name, count, fruit, day in orders]
    answers = [f"{day[:3]}|{fruit}|x{count}|{name}\n" for name, count, fruit, day in orders]
    starts, ends = (tokenizer(each)["input_ids"] for each in (prompts, answers))
    inputs = tokenizer.pad(
        {"input_ids": [start + end for start, end in zip(starts, ends, strict=True)]},
        padding_side="right",
        return_tensors="pt",
    )
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for row, start in zip(inputs["labels"], starts, strict=True):
        row[: len(start)] = -100
    return inputs.to(device)


class PeakMemory:
    """The most that the process holds within a `with`: allocated on a GPU, or else resident."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._done, self._resident = device, threading.Event(), 0
        self._sampler = threading.Thread(target=self._sample)

    def _sample(self) -> None:
        process = psutil.Process()
        while not self._done.wait(0.002):
            self._resident = max(self._resident, process.memory_info().rss)

    def mib(self) -> float:
        on_gpu = self._device.type == "cuda"
        return (torch.cuda.max_memory_allocated(self._device) if on_gpu else self._resident) / 2**20

    def __enter__(self) -> "PeakMemory":
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()


def train(arguments: argparse.Namespace, weights: str, steps: int) -> dict[str, float]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config = None if weights == "bf16" else hf_quant.HfQuantConfig(weights)
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, quantization_config=config, dtype=torch.bfloat16, device_map=device
    )
    if config:
        model = prepare_model_for_kbit_training(model)
    else:  # on a float model that function would cast every weight to float32
        enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
        (enable or model.gradient_checkpointing_enable)()
    torch.manual_seed(0)
    lora = LoraConfig(
        r=arguments.rank,
        lora_alpha=2 * arguments.rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(model, lora)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-4)
    print(f"\n{weights}: training {sum(each.numel() for each in trained):,} parameters", flush=True)

    orders = [(a, b, c, d) for a in NAMES for b in range(2, 30) for c in FRUITS for d in DAYS]
    random.Random(0).shuffle(orders)
    held_out, orders = batch(tokenizer, orders[:HELD_OUT], device), orders[HELD_OUT:]

    def evaluate() -> float:
        with torch.no_grad(), quick_products(model):
            return model.eval()(**held_out).loss.item()

    before = evaluate()
    model.train()
    start = time.perf_counter()
    with PeakMemory(device) as peak, quick_products(model):
        for step in range(steps):
            chosen = random.Random(step).sample(orders, arguments.batch_size)
            loss = model(**batch(tokenizer, chosen, device), use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(
                f"step {step + 1:3}  loss {loss.item():.3f}  peak {peak.mib():.0f} MiB", flush=True
            )
    seconds, most = (time.perf_counter() - start) / steps, peak.mib()
    if config and arguments.output:
        model.save_pretrained(arguments.output)
    return {"before": before, "after": evaluate(), "peak": most, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default="ibm-granite/granite-3.1-1b-a400m-instruct",
        help="a causal LM's name or folder",
    )
    parser.add_argument("--weights", default="int4", help="the format (default: int4)")
    parser.add_argument("--steps", type=int, default=6, help="0 skips it (default: 6)")
    parser.add_argument(
        "--bf16-steps",
        type=int,
        default=2,
        help="0 skips bf16; the second step is the first with the optimizer's state (default: 2)",
    )
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--output", type=Path, help="a folder to save the adapter in")
    arguments = parser.parse_args()
    runs = {arguments.weights: arguments.steps, "bf16": arguments.bf16_steps}
    if min(runs.values()) < 0 or min(max(runs.values()), arguments.batch_size, arguments.rank) < 1:
        parser.error("Steps, the batch size and the rank must be positive.")
    try:
        hf_quant.HfQuantConfig(arguments.weights)
        AutoTokenizer.from_pretrained(arguments.model)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    results = {}
    for weights, steps in runs.items():
        if steps:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[weights] = process.submit(train, arguments, weights, steps).result()
    print(f"\n{'':10} {'steps':>5} {'held-out loss':>16} {'peak MiB':>9} {'s/step':>7}")
    for weights, each in results.items():
        losses = f"{each['before']:.3f} -> {each['after']:.3f}"
        print(
            f"{weights:10} {runs[weights]:5} {losses:>16} {each['peak']:9.0f} "
            f"{each['seconds']:7.1f}"
        )
    if len(results) == 2:
        ratio = results[arguments.weights]["peak"] / results["bf16"]["peak"]
        print(f"\nTraining peaks at {ratio:.2f} of bf16's memory.")


if __name__ == "__main__":
    main()
