"""Whole models through `generate` on the CPU, in bfloat16 unless they say otherwise."""

import itertools
import math
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from timing import print_table

import hf_quant
from hf_quant import HfQuantConfig

PREFILL_TOKENS, DECODE_TOKENS, TURNS = 256, 12, 5
SLOW_PREFILL_SECONDS = 2.5  # one that takes longer has averaged its noise, and is not repeated


class Speed(NamedTuple):
    decode: float  # tokens a second
    prefill: float


def load(name: str, config: Any = None, dtype: torch.dtype = torch.bfloat16) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, dtype=dtype, device_map="cpu"
    )


def bits_per_weight(model: Any) -> float:
    """Of the packed weights, with their scales; 16 for a model that has none."""
    packed = [each for each in hf_quant.report(model).entries if each.backend]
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


def compile_decoding(model: Any) -> Any:
    """Compile the one-token step, as `generate` does by itself on a GPU."""
    eager = model.forward
    compiled = torch.compile(eager, fullgraph=True, options={"size_asserts": False})

    def forward(
        input_ids: torch.Tensor,
        logits_to_keep: int = 0,
        attention_mask: Any = None,
        position_ids: Any = None,
        **rest: Any,
    ) -> Any:
        step = compiled if input_ids.shape[1] == 1 else eager
        return step(input_ids, attention_mask, position_ids, logits_to_keep=logits_to_keep, **rest)

    model.forward = forward
    model.generation_config.cache_implementation = "static"
    return model


def token_times(model: Any, prompt_tokens: int, new_tokens: int) -> list[float]:
    """The seconds that each new token took; the first includes the prompt."""
    prompt = torch.randint(
        100, 20_000, (1, prompt_tokens), generator=torch.Generator().manual_seed(0)
    )
    stamps = [time.perf_counter()]

    def stamp(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        stamps.append(time.perf_counter())
        return scores

    model.generate(
        prompt,
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        do_sample=False,
        logits_processor=[stamp],
    )
    return [end - start for start, end in itertools.pairwise(stamps)]


def best_speeds(models: dict[str, Any], turns: int = TURNS) -> dict[str, Speed]:
    """The models take turns, and each keeps its best. A decode turn counts its median token."""
    decode, prefill = dict.fromkeys(models, math.inf), dict.fromkeys(models, math.inf)
    for _, (label, model) in itertools.product(range(turns), models.items()):
        steps = token_times(model, 1, DECODE_TOKENS + 1)[1:]
        decode[label] = min(decode[label], statistics.median(steps))
    for _, (label, model) in itertools.product(range(turns // 2), models.items()):
        if not SLOW_PREFILL_SECONDS < prefill[label] < math.inf:
            prefill[label] = min(prefill[label], token_times(model, PREFILL_TOKENS, 1)[0])
    return {label: Speed(1 / decode[label], PREFILL_TOKENS / prefill[label]) for label in models}


def model_table(name: str, compiled: bool) -> dict[str, Speed]:
    models = {"bf16": load(name), "float32": load(name, dtype=torch.float32)}
    models |= {label: load(name, config) for label, config in peers().items()}
    start = time.perf_counter()
    models["hf_quant int4"] = load(name, HfQuantConfig(backend="native"))
    seconds = time.perf_counter() - start
    count = sum(
        each.weights for each in hf_quant.report(models["hf_quant int4"]).entries if each.backend
    )
    models["hf_quant W4A8"] = load(name, HfQuantConfig(activations="int8", backend="native"))
    small = HfQuantConfig(embeddings="int8", backend="native")
    models["hf_quant int4, int8 embeddings"] = load(name, small)
    if compiled:
        models["the same, compiled"] = compile_decoding(load(name, small))
    speeds = best_speeds(models)
    table = [
        [
            label,
            *speed,
            speed.decode / speeds["bf16"].decode,
            *(a / b for a, b in zip(speed, speeds["torchao int4"], strict=True)),
        ]
        for label, speed in speeds.items()
    ]
    header = ["", "Decode", "Prefill", "Decode / bf16", "Decode / torchao", "Prefill / torchao"]
    print_table(f"{Path(name).name}, tokens a second", header, table)
    rate = count / seconds / 1e6
    print(f"\nLoading as int4 took {seconds:.1f} s: {rate:.0f} million weights a second.")
    return speeds


def plot(speeds: dict[str, dict[str, Speed]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3 * len(speeds)), layout="constrained")
    figure.suptitle(title, fontsize=10)
    grid = figure.subplots(len(speeds), 2, sharey="row", squeeze=False)
    for row, (name, results) in zip(grid, speeds.items(), strict=True):
        colours = [
            "tab:blue" if label.startswith(("hf_quant", "the same")) else "darkgray"
            for label in results
        ]
        for axes, phase in zip(row, Speed._fields, strict=True):
            bars = axes.barh(
                list(results), [getattr(each, phase) for each in results.values()], color=colours
            )
            axes.bar_label(bars, fmt="%.0f", padding=2)
            axes.set_title(f"{Path(name).name}: {phase}, tokens/s", fontsize=9)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].invert_yaxis()
    figure.savefig(path, dpi=90)
