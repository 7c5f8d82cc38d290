"""What each method loses, at how many bits, and how long it takes, beside other tools.

The loss is measured in float32 against the original, on the first windows of a text file and of
some Python source. Each result is kept in a JSON file, so that a long run can be resumed.
"""

import argparse
import inspect
import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import rival_models
import rivals
import torch
import transformers
from models import bits_per_weight
from timing import GRANITE, SMOL, SMOL_LARGE, Cost, machine, print_table

from hf_quant import HfQuantConfig
from hf_quant.data import Reader
from hf_quant_cli import evaluation
from hf_quant_cli.text_windows import cut_windows

WINDOW, TEXT_WINDOWS, CODE_WINDOWS = 512, 8, 4
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
GRANITE_DENSE = "ibm-granite/granite-3.3-2b-instruct"
# A setting is a method with its options, then the bits of a code (for "target_bits", of a weight).
SETTINGS = {
    SMOL_LARGE: "Q4_K:4 Q4_K+imatrix:4 search:4",
    GRANITE_DENSE: "Q4_K:4 Q4_K+imatrix:4 search:4",
    GRANITE: "NF4:4 HQQ:4 SINQ:4 Q4_K:4 Q4_K+imatrix:4 search:4 calibrated:4",
    SMOL: """nearest:3 nearest:4 NF4:4 HQQ:3 HQQ:4 SINQ:3 SINQ:4 AutoRound:4
        search+float_scales:4 search:3 search:4 calibrated:4
        search+portable:4 calibrated+portable:4
        search+target_bits:4.55 search+int4_embeddings:4""",
}
OTHER_MODELS_SETTINGS = "nearest:4 search:4 calibrated:4"
OPTIONS: dict[str, dict[str, Any]] = {
    "portable": {"portable": True},
    "float_scales": {"compact_scales": False},
    "int8_embeddings": {"embeddings": "int8"},
    "int4_embeddings": {"embeddings": "int4"},
}


def config_for(setting: str, **rest: Any) -> HfQuantConfig:
    name, _, bits = setting.partition(":")
    method, *flags = name.split("+")
    settings: Any = {"target_bits": bits} if "target_bits" in flags else {"weights": f"int{bits}"}
    for flag in set(flags) - {"target_bits"}:
        settings |= OPTIONS[flag]
    return HfQuantConfig(method=method, **settings, **rest)


def ours(name: str, setting: str) -> tuple[Any, dict[str, float]]:
    with Cost() as cost:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, quantization_config=config_for(setting, backend="native")
        )
    bits = bits_per_weight(model)
    return model.to(torch.float32), {"bits": bits, "seconds": cost.seconds, "peak": cost.peak_mib}


def measure(
    name: str, settings: list[str], text: Path, gguf: Path
) -> Iterator[tuple[str, dict[str, Any]]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sources = {
        "text": ([text.read_text(encoding="utf-8-sig")], TEXT_WINDOWS),
        "code": ([inspect.getsource(argparse.HelpFormatter)], CODE_WINDOWS),
    }
    windows = {
        kind: cut_windows(tokenizer, texts, WINDOW, count * WINDOW)
        for kind, (texts, count) in sources.items()
    }
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = {
        kind: [evaluation.log_probabilities(original, window) for window in windows[kind]]
        for kind in windows
    }
    del original
    for setting in settings:
        if setting.partition(":")[0] in rival_models.NAMES:
            model, costs = rival_models.quantized(name, setting, text, gguf)
        else:
            model, costs = ours(name, setting)
        losses = {
            kind: asdict(evaluation.compare(expected[kind], model, windows[kind]))
            for kind in windows
        }
        del model
        yield setting, {**costs, "machine": machine(), **losses}


@torch.no_grad()
def encoder_table(text: Path) -> None:
    """A model that cannot write is calibrated on Python's reference manual."""
    paragraphs = [each for line in Reader(text) for each in line.splitlines() if len(each) > 200]
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    inputs = tokenizer(paragraphs[:64], max_length=48, truncation=True, padding=True)
    dataset = [each for topic in topics.values() for each in topic.split("\n\n")][:400]

    def states(config: HfQuantConfig | None) -> torch.Tensor:
        model = transformers.AutoModel.from_pretrained(ENCODER, quantization_config=config)
        batch = inputs.convert_to_tensors("pt")
        return model(**batch).last_hidden_state[batch.attention_mask.bool()]

    expected, rows = states(None), []
    for setting in ("nearest:4", "search:4", "calibrated:4", "search+target_bits:4.55"):
        has_data = setting not in ("nearest:4", "search:4")
        error = states(config_for(setting, dataset=dataset if has_data else None)) - expected
        rows.append([setting, float(error.square().sum() / expected.square().sum())])
    print_table(Path(ENCODER).name, ["Setting", "Relative squared error"], rows)


def table(name: str, results: dict[str, Any]) -> None:
    def losses(each: dict[str, float]) -> list[Any]:
        return [each["kl"], f"{each['perplexity']:.2f}", f"{each['top1_agreement']:.1%}"]

    first = next(iter(results.values()))
    text, code = (f"{first[kind]['original_perplexity']:.2f}" for kind in ("text", "code"))
    rows: list[list[Any]] = [["original", None, None, text, None, None, code, None, None]]
    for setting, each in sorted(results.items(), key=_by_size_then_loss):
        label = setting.partition(":")[0].replace("+", ", ").replace("_scales", " scales")
        label = label.replace("_embeddings", " embeddings")
        rows.append(
            [label, each["bits"], *losses(each["text"]), *losses(each["code"]), each.get("seconds")]
        )
    kinds = ["Text: KL", "perplexity", "top-1", "Code: KL", "perplexity", "top-1"]
    print_table(Path(name).name, ["Method", "Bits", *kinds, "Seconds"], rows)
    peaks = (f"{key} {each['peak']:,.0f}" for key, each in results.items() if "peak" in each)
    print(f"\nPeak of anonymous memory while quantizing, in MiB: {', '.join(peaks)}")


def _by_size_then_loss(item: tuple[str, dict[str, Any]]) -> tuple[float, float]:
    return math.floor(item[1]["bits"]), -item[1]["text"]["kl"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file, such as WikiText-2's")
    parser.add_argument("--models", nargs="+", default=list(SETTINGS), help=f"or {ENCODER}")
    parser.add_argument("--only", nargs="+", metavar="SETTING", help="such as calibrated:3")
    parser.add_argument("--results", type=Path, help="a JSON file, whose results are not redone")
    parser.add_argument("--gguf", type=Path, help="a folder of files such as MODEL-Q4_K.gguf")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rivals.install()
    print(machine())
    store = arguments.results
    results = json.loads(store.read_text()) if store and store.exists() else {}
    for name in arguments.models:
        if name == ENCODER:
            encoder_table(arguments.text)
            continue
        done = results.setdefault(name, {})
        settings = arguments.only or SETTINGS.get(name, OTHER_MODELS_SETTINGS).split()
        if arguments.gguf is None:
            settings = [each for each in settings if not each.startswith(rival_models.GGUF)]
        if left := [each for each in settings if each not in done]:
            for setting, result in measure(name, left, arguments.text, arguments.gguf):
                done[setting] = result
                if store:
                    store.write_text(json.dumps(results, indent=1))
        table(name, done)


if __name__ == "__main__":
    main()
