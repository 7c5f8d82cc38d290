"""Whole models through `generate` on the CPU, in bfloat16, beside their rivals."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers
from llama_programs import LlamaCpp
from size_and_loss import Loss, first_windows, mebibytes
from timing import print_table
from workloads import FIGURES, best_figures, through_generate

import hf_quant
from hf_quant import HfQuantConfig

LLAMA_CPP = "llama.cpp Q4_0"
# Q4_0 keeps its head in 6 or 8 bits, so this setting is the one of about its size.
LIKE_Q4_0 = "hf_quant int4, int8 embeddings"
SIZE, LOSS = "MiB", "KL"
TURNS = 5

ModelFigures = dict[str, dict[str, float]]  # They are by rival, and then by figure.


def load(name: str, config: Any = None, dtype: torch.dtype = torch.bfloat16) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, dtype=dtype, device_map="cpu"
    )


def distinct_packed_entries(model: Any) -> list[Any]:
    """The report's packed weights. A tied one counts once, as only its first entry has bytes."""
    return [each for each in hf_quant.report(model).entries if each.backend and each.nbytes]


def bits_per_weight(model: Any) -> float:
    """Of the packed weights, with their scales; 16 for a model that has none."""
    packed = distinct_packed_entries(model)
    if not packed:
        return 16.0
    return 8 * sum(each.nbytes for each in packed) / sum(each.weights for each in packed)


def peers() -> dict[str, Any]:
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    return {
        "bitsandbytes NF4": transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        ),
        "quanto int4": transformers.QuantoConfig("int4"),
        "torchao int4": transformers.TorchAoConfig(PrototypeInt4WeightOnlyConfig(group_size=64)),
    }


def model_table(
    name: str, llama_cpp: LlamaCpp | None, with_peers: bool, text: Path | None
) -> ModelFigures:
    """The speeds, the size and, with a text, the loss of each rival."""
    configs: dict[str, Any] = {}
    if with_peers:
        configs = {"bf16": None, **peers()}
        configs["hf_quant int4, not fused"] = HfQuantConfig(backend="native", fused=False)
        configs["hf_quant int4"] = HfQuantConfig(backend="native")
    models = {label: load(name, config) for label, config in configs.items()}
    start = time.perf_counter()
    models[LIKE_Q4_0] = load(name, HfQuantConfig(embeddings="int8", backend="native"))
    seconds = time.perf_counter() - start

    rivals = {label: through_generate(model) for label, model in models.items()}
    if llama_cpp:
        rivals[LLAMA_CPP] = llama_cpp.run
    figures = best_figures(rivals, TURNS)
    loss = Loss(name, first_windows(name, text)) if text else None
    for label, model in models.items():
        figures[label] |= {SIZE: mebibytes(model)} | ({LOSS: loss.of_model(model)} if loss else {})
    if llama_cpp:
        figures[LLAMA_CPP][SIZE] = llama_cpp.mebibytes()
        figures[LLAMA_CPP] |= {LOSS: loss.of_gguf(llama_cpp.gguf)} if loss else {}
    rows = [[label, *each.values()] for label, each in figures.items()]
    print_table(f"{Path(name).name}, tokens a second", ["", *figures[LIKE_Q4_0]], rows)

    rate = sum(each.weights for each in distinct_packed_entries(models[LIKE_Q4_0])) / seconds / 1e6
    print(f"\nLoading as int4 took {seconds:.1f} s: {rate:.0f} million weights a second.")
    return figures


def llama_cpp_table(figures: dict[str, ModelFigures]) -> None:
    rows = [
        [figure, *(each[LIKE_Q4_0][figure] / each[LLAMA_CPP][figure] for each in figures.values())]
        for figure in FIGURES
    ]
    header = ["", *(Path(name).name for name in figures)]
    print_table(f"{LIKE_Q4_0}, as a multiple of {LLAMA_CPP}'s speed", header, rows)
