"""Our kernels beside others, in bfloat16. Tiny sizes run each call once and time nothing."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpu.steps import Machine, Result, Skip, Step, captured, compact, large_weight, searched
from hf_quant import HfQuantConfig, quantize
from hf_quant_kernels import Format, Layout, Request
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.ops.gradient_codec import GradientCodec
from hf_quant_kernels.ops.product import linear
from hf_quant_kernels.triton import guard, operations, tiles, tuning

BF16 = torch.bfloat16
GROUP = 128
SQUARE = (8192, 8192)
LLAMA_SHAPES = [(1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]
STREAMED_BYTES = 1 << 28  # several times the L2 cache, so that weights come from memory
Call = Callable[[], Any]


def timing_steps(machine: Machine) -> Iterator[Step]:
    int4, w8a8 = searched("int4", GROUP), searched("int8", activations="int8")
    if machine.tiny:
        cases = [(compact(), (GROUP, GROUP), (1,))]
    else:
        others = [searched("int6", GROUP), *map(searched, ("fp6_e3m2", "mxfp6_e2m3", "int8"))]
        cases = [(compact(), shape, (1, 8, 16, 64, 256, 1024)) for shape in LLAMA_SHAPES]
        cases += [(fmt, SQUARE, (1, 16, 64)) for fmt in (compact(), searched("int4"))]
        cases += [(fmt, SQUARE, (1, 16, 4096)) for fmt in (int4, *others, w8a8)]
    for fmt, shape, row_counts in cases:
        yield f"time linear {fmt} {shape}", time_linear, fmt, shape, row_counts
    yield "time experts", time_experts, (1,) if machine.tiny else (1, 4, 16, 1024)
    for op in ("group_quantize", "group_dequantize", "group_reduce"):
        yield f"time {op}", time_groups, op
    yield "time quantizing", time_quantizing
    yield "time GemLite", time_gemlite
    for shape in [] if machine.tiny else LLAMA_SHAPES:
        for rows in (1, 8, 16):
            yield f"time tiles {shape} rows={rows}", time_tiles, shape, rows


def microseconds(calls: list[Call]) -> dict[str, float]:
    """The median time of one call: on the GPU, from a CUDA graph of all `calls`, and on the host,
    from making them without a graph and without waiting."""
    calls = calls * -(-16 // len(calls))

    def call_all() -> None:
        for call in calls:
            call()

    graph, _ = captured(call_all)
    on_gpu, on_host = [], []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy until the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        torch.cuda.synchronize()
        on_gpu.append(1e3 * start.elapsed_time(end) / len(calls))
        before = time.perf_counter()
        call_all()
        on_host.append(1e6 * (time.perf_counter() - before) / len(calls))
    torch.cuda.synchronize()
    return {
        "gpu": round(statistics.median(on_gpu), 1),
        "host": round(statistics.median(on_host), 1),
    }


def race(machine: Machine, entrants: dict[str, list[Call]]) -> Result:
    """Each entrant is the same call on several copies of its weights."""
    for calls in entrants.values():
        calls[0]()
    if machine.tiny:
        return {"microseconds": {}}
    machine.wait_for_turn()
    return {"microseconds": {name: microseconds(calls) for name, calls in entrants.items()}}


def capability(x: Tensor) -> int:
    """The major compute capability of the NVIDIA GPU that holds x, or 0."""
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda and torch.version.cuda else 0


def copies(machine: Machine, nbytes: int) -> range:
    return range(1 if machine.tiny else -(-STREAMED_BYTES // nbytes))


@torch.no_grad()
def time_linear(
    machine: Machine, fmt: Format, shape: tuple[int, int], row_counts: tuple[int, ...]
) -> Result:
    layout, device, bind = Layout(fmt, *shape), machine.device, functools.partial
    packed = [large_weight(layout, device) for _ in copies(machine, layout.nbytes)]
    floats = copies(machine, 2 * shape[0] * shape[1])
    dense = [torch.randn(shape, dtype=BF16, device=device) for _ in floats]
    entrants = {}
    for rows in row_counts:
        x = torch.randn(rows, shape[1], dtype=BF16, device=device)
        entrants[f"{rows} hf_quant"] = [bind(linear, x, each, None, "triton") for each in packed]
        entrants[f"{rows} bf16"] = [bind(torch.nn.functional.linear, x, each) for each in dense]
        if (fmt.weights, fmt.group_size) == ("int4", GROUP) and rows <= 16 and capability(x) >= 8:
            entrants[f"{rows} _weight_int4pack_mm"] = [int4pack(x, *shape) for _ in packed]
    return race(machine, entrants)


def time_tiles(machine: Machine, shape: tuple[int, int], rows: int) -> Result:
    """The plans that the tuner would try. The first is that of `tiles.py`, and should win."""
    layout, device = Layout(compact(), *shape), machine.device
    request = Request("linear", device, BF16, rows, layout)
    packed = [large_weight(layout, device) for _ in copies(machine, layout.nbytes)]
    x, entrants = torch.randn(rows, shape[1], dtype=BF16, device=device), {}
    for plan in tuning.candidates(request, tiles.plan_for(request, tiles.card_of(device))):
        if guard.fault(request, plan, None) is None:
            kernel = operations.build(request, plan)
            name = f"{plan.kernel} {plan.outputs}x{plan.columns} w{plan.warps} s{plan.stages}"
            entrants[name] = [functools.partial(kernel, x, each, None) for each in packed]
    return race(machine, entrants)


def int4pack(x: Tensor, outputs: int, columns: int) -> Call:
    grid = torch.rand(columns // GROUP, outputs, 2, dtype=BF16, device=x.device)
    codes = torch.randint(256, (outputs, columns // 2), dtype=torch.uint8, device=x.device)
    packed = torch._convert_weight_to_int4pack(codes, 8)
    return lambda: torch._weight_int4pack_mm(x, packed, GROUP, grid)


@torch.no_grad()
def time_experts(machine: Machine, token_counts: tuple[int, ...]) -> Result:
    """A whole block of Qwen3-30B-A3B. The rival is given sorted rows, and only multiplies."""
    experts, top_k, hidden, inner = (4, 2, 32, 16) if machine.tiny else (128, 8, 2048, 768)
    device, shapes = machine.device, [(2 * inner, hidden), (hidden, inner)]
    up, down = (large_weight(Layout(compact(), *shape, experts), device) for shape in shapes)
    stacks = [torch.randn(experts, *shape, dtype=BF16, device=device).mT for shape in shapes]

    def ours(routing: Tensor, ids: Tensor) -> Call:
        x = torch.randn(len(ids), hidden, dtype=BF16, device=device)
        return lambda: experts_block(x, up, down, ids, routing, "silu", "triton")

    def grouped(ids: Tensor) -> Call:
        ends = ids.flatten().bincount(minlength=experts).cumsum(0).int()
        inputs = [torch.randn(ids.numel(), k, dtype=BF16, device=device) for _, k in shapes]
        return lambda: [torch._grouped_mm(*pair, ends) for pair in zip(inputs, stacks, strict=True)]

    entrants = {}
    for tokens in token_counts:
        # Each call is routed differently, so that it reads other experts than the one before.
        scores = torch.rand(16, tokens, experts, device=device)
        routes = [each.topk(top_k) for each in scores]
        entrants[f"{tokens} hf_quant"] = [ours(weights.to(BF16), ids) for weights, ids in routes]
        if capability(scores) in (9, 10):  # elsewhere it waits for the GPU, so no graph can hold it
            entrants[f"{tokens} _grouped_mm"] = [grouped(ids) for _, ids in routes]
    return race(machine, entrants)


def time_groups(machine: Machine, op: str) -> Result:
    """One stage of the 4-bit exchange on a bucket of 25 MiB, fused and in plain PyTorch."""
    x = torch.randn(4 if machine.tiny else 102400, 64, device=machine.device)
    error, half, entrants = torch.zeros_like(x, dtype=BF16), len(x) // 2, {}
    for backend in ("triton", "torch"):
        codec = GradientCodec(4, "balanced", backend)
        packed = codec.quantize(x)[:2]
        call = {
            "group_quantize": functools.partial(codec.quantize, x, None, error, 0.8),
            "group_dequantize": functools.partial(codec.dequantize, *packed, x.dtype),
            "group_reduce": functools.partial(
                codec.reduce, *packed, 2, half, x.dtype, error[:half], 0.8
            ),
        }[op]
        entrants[backend] = [call]
    return race(machine, entrants)


def time_quantizing(machine: Machine) -> Result:
    """The default method on Llama-3-8B's largest matrix, and on the size of one small expert."""
    machine.require_gpus()

    def milliseconds(outputs: int, columns: int) -> float:
        layer = torch.nn.Linear(columns, outputs, False, machine.device, BF16)
        torch.cuda.synchronize()
        start = time.perf_counter()
        quantize(torch.nn.Sequential(layer), HfQuantConfig())
        torch.cuda.synchronize()
        return round(1e3 * (time.perf_counter() - start), 1)

    shapes = [(14336, 4096), (1536, 2048)]
    for shape in shapes:
        milliseconds(*shape)
    machine.wait_for_turn()
    times = {str(each): statistics.median(milliseconds(*each) for _ in range(3)) for each in shapes}
    return {"milliseconds": times}


@torch.no_grad()
def time_gemlite(machine: Machine) -> Result:
    machine.require_gpus()
    if not importlib.util.find_spec("gemlite"):
        raise Skip("GemLite is not installed")
    from gemlite.core import DType, GemLiteLinear

    size, device = SQUARE[0], machine.device
    layout = Layout(searched("int4", GROUP), *SQUARE)

    def gemlite_layer() -> Any:
        layer = GemLiteLinear(
            4,
            group_size=GROUP,
            in_features=size,
            out_features=size,
            input_dtype=DType.FP16,
            output_dtype=DType.FP16,
        )
        grid = torch.rand(size * size // GROUP, 1, dtype=torch.float16, device=device)
        codes = torch.randint(16, SQUARE, dtype=torch.uint8, device=device)
        layer.pack(codes, grid / 64, grid * 15, None)
        return layer

    packed = [large_weight(layout, device) for _ in copies(machine, layout.nbytes)]
    layers, entrants = [gemlite_layer() for _ in packed], {}
    for rows in (1, 16):
        x = torch.randn(rows, size, dtype=torch.float16, device=device)
        entrants[f"{rows} hf_quant"] = [functools.partial(linear, x, each) for each in packed]
        entrants[f"{rows} GemLite"] = [functools.partial(layer, x) for layer in layers]
    return race(machine, entrants)
