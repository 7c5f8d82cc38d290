"""The CPU kernels' targets, each as a ratio between rivals that take turns in one race."""

import copy
import functools
from collections.abc import Iterator

import torch
from layers import Layer, aten_int4, floats, measure, ours
from timing import print_table, race
from transformers import GraniteMoeConfig
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts

import hf_quant
from hf_quant_kernels.formats import FAMILIES

Row = tuple[str, str, float | str]  # what is measured, its target, and the result
ATEN_TARGETS = {1: 1.3, 2: 1.6, 4: 1.6, 8: 1.6, 16: 2, 32: 2, 64: 2}
# A neighbour on a shared machine slows the rivals unequally, so each needs a quiet turn.
MANY_TURNS = 31
FORMAT_ROWS = (1, 2, 4, 8, 16, 64, 128, 512)


def int4_rows() -> Iterator[Row]:
    int4, w4a8 = ours("int4"), ours("int4", group_size=64, activations="int8")
    layers = {"int4": int4, "aten": aten_int4()}
    for rows, target in ATEN_TARGETS.items():
        times = measure(layers, rows, MANY_TURNS)
        yield f"Speed over aten's int4, rows: {rows}", f"≥ {target}", times["aten"] / times["int4"]
    layers = {"4": int4, "1": lambda x: int4(x[:1]), "W4A8": lambda x: w4a8(x[:1])}
    times = measure(layers, 4, MANY_TURNS)
    yield "Speed over W4A8 in groups of 64, 1 row", "≥ 1", times["W4A8"] / times["1"]
    yield "Time of 4 rows over that of 1", "≤ 2", times["4"] / times["1"]


def format_rows() -> Iterator[Row]:
    formats = {name: ours(name) for name in FAMILIES}
    times = measure(formats, 1)
    for name in (name for name in formats if name.startswith(("fp6", "mx"))):
        yield f"Time of {name} over int6's, 1 row", "≤ 1.25", times[name] / times["int6"]
    formats |= {"W4A8": ours("int4", activations="int8"), "W8A8": ours("int8", activations="int8")}
    ratios: dict[tuple[str, int], float] = {}
    rivals: dict[str, Layer] = floats()
    for rows in FORMAT_ROWS:
        times = measure({**formats, **rivals}, rows, turns=5)
        fastest = min(times[name] for name in rivals)
        ratios |= {(name, rows): times[name] / fastest for name in formats}
    (name, rows), worst = max(ratios.items(), key=lambda item: item[1])
    result = f"{worst:.2f} ({name}, {rows} rows)"
    yield "Any format's time over the faster float one's, at worst", "≤ 1.1", result


def experts_rows() -> Iterator[Row]:
    """One experts block of granite-3.1-1b-a400m, with random weights and even routing."""
    blocks = {}
    for code in ("eager", "grouped_mm"):
        config = GraniteMoeConfig(hidden_size=1024, intermediate_size=512, num_local_experts=32)
        config._experts_implementation = code
        block = GraniteMoeExperts(config)
        for weight in block.parameters():
            torch.nn.init.normal_(weight, std=0.02)
        for dtype in (torch.float32, torch.bfloat16):
            blocks[f"{code}, {dtype}"] = copy.deepcopy(block).to(dtype), dtype
    settings = hf_quant.HfQuantConfig("int4", backend="native")
    blocks["int4"] = hf_quant.quantize(block.bfloat16(), settings), torch.bfloat16
    for tokens in (256, 2048):
        x, (routing, ids) = torch.randn(tokens, 1024), torch.rand(tokens, 32).topk(8)
        calls = {
            name: functools.partial(block, x.to(dtype), ids, routing.to(dtype))
            for name, (block, dtype) in blocks.items()
        }
        times = race(calls, turns=15)
        speed = min(time for name, time in times.items() if name != "int4") / times["int4"]
        yield f"Granite's experts over the faster float ones, tokens: {tokens:,}", "≥ 1.5", speed


def targets_table() -> None:
    rows = [*int4_rows(), *format_rows(), *experts_rows()]
    print_table("The kernels' targets", ["", "Target", "Measured"], rows)
