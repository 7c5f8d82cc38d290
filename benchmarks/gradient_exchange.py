"""Fine-tune a LoRA on several ranks, with and without quantized gradients, and compare the runs.

    torchrun --nproc-per-node 4 benchmarks/gradient_exchange.py --devices-per-node 2

The text is Python's own language reference, which comes with the interpreter.
"""

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)

from hf_quant_integrations.accelerate import quantize_gradients

RUNS: dict[str, dict[str, Any] | None] = {
    "uncompressed": None,
    "4-bit": {"bits": 4},
    "4-bit-no-loco": {"bits": 4, "loco": False},
    "8-bit": {"bits": 8},
}
HELD_OUT = 64  # sequences


def sequences(model: str, length: int) -> list[dict[str, torch.Tensor]]:
    text = "\n".join(" ".join(each.split()) for each in topics.values())
    # Some topics repeat others, which would put held-out text among the rest.
    text = ". ".join(dict.fromkeys(text.split(". ")))
    ids = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)
    rows = ids[: len(ids) // length * length].view(-1, length)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows[order]]


def adapter(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


def train(options: argparse.Namespace, data: list[Any], run: str, folder: str) -> dict[str, Any]:
    set_seed(options.seed)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = get_peft_model(
        model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    arguments = TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        learning_rate=options.learning_rate,
        seed=options.seed,
        ddp_find_unused_parameters=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=data[HELD_OUT:], eval_dataset=data[:HELD_OUT])
    trainer.remove_callback(PrinterCallback)
    settings, exchange = RUNS[run], None
    if settings is not None:
        exchange = quantize_gradients(
            trainer, devices_per_node=options.devices_per_node, **settings
        )
    start, ranks = adapter(model), arguments.world_size
    trainer.train()
    replicas = trainer.accelerator.gather(adapter(model)[None])
    if not (replicas == replicas[0]).all():
        raise RuntimeError(f"The ranks ended the {run} run with different adapters.")
    result = {"loss": trainer.evaluate()["eval_loss"], "update": replicas[0] - start}
    if exchange is None:
        # Only now: a Trainer that evaluates first may never wrap its model for DDP.
        with model.disable_adapter():
            return result | {"untrained": trainer.evaluate()["eval_loss"]}
    # A ring all-reduce sends each value twice, except for the rank's own share.
    bf16_bytes = options.steps * 2 * len(start) * 2 * (ranks - 1) / ranks
    return result | {"traffic": exchange.bytes_sent / bf16_bytes}


def compare(*command: str) -> dict[str, dict[str, Any]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", nargs="+", choices=list(RUNS)[1:], default=list(RUNS)[1:])
    parser.add_argument("--devices-per-node", type=int, help="default: the ranks on each host")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--length", type=int, default=32, help="tokens for each rank and step")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(command or None)
    if PartialState(cpu=not torch.cuda.is_available()).num_processes < 2:
        parser.error("start two or more ranks, with torchrun or accelerate launch")
    data = sequences(options.model, options.length)
    with tempfile.TemporaryDirectory() as folder:
        results = {
            run: train(options, data, run, folder) for run in ["uncompressed", *options.runs]
        }
    exact = results["uncompressed"]["update"]
    for result in results.values():
        result["distance"] = float((result["update"] - exact).norm() / exact.norm())
    return results


def table(results: dict[str, dict[str, Any]]) -> str:
    (_, plain), *others = results.items()
    lines = [
        f"{'':14}{'held-out loss':>14}{'update off by':>15}{'bytes / bf16':>14}",
        f"{'untrained':14}{plain['untrained']:14.4f}",
        f"{'uncompressed':14}{plain['loss']:14.4f}",
    ]
    lines += [
        f"{run:14}{each['loss']:14.4f}{each['distance']:15.1%}{each['traffic']:14.3f}"
        for run, each in others
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    PartialState(cpu=not torch.cuda.is_available()).print(table(compare()))
    torch.distributed.destroy_process_group()
