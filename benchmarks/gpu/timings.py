"""Our kernels beside others, in bfloat16. Tiny sizes run each call once and time nothing."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from steps import Machine, Result, Skip, Steps, captured, large_weight, searched

from hf_quant_kernels import Format, Layout
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.ops.product import linear

BF16 = torch.bfloat16
GROUP = 128
Call = Callable[[], Any]


def timing_steps(machine: Machine) -> Steps:
    """Each step names the speed-up over its first rival that we aim for on an H100."""
    int4, w8a8 = searched("int4", GROUP), searched("int8", activations="int8")
    cases: list[tuple[Format, int, float | None]] = [(int4, 1, 2.5), (w8a8, 4096, 1.4)]
    if not machine.tiny:
        six = [searched("int6", GROUP), searched("fp6_e3m2"), searched("mxfp6_e2m3")]
        cases += [(int4, 16, 2.5), *((fmt, rows, 1.9) for fmt in six for rows in (1, 16))]
        cases += [(int4, rows, None) for rows in (2, 64, 256, 512)]
        cases += [
            (searched(weights), rows, None) for weights in ("int4", "int8") for rows in (1, 16)
        ]
        cases += [(fmt, rows, 0.85) for fmt in (int4, six[0]) for rows in (1024, 4096)]
    for fmt, rows, target in cases:
        yield f"time linear {fmt} rows={rows}", time_linear, fmt, rows, target
    for tokens in [1] if machine.tiny else [1, 4, 16, 1024]:
        yield f"time experts tokens={tokens}", time_experts, tokens, 2.5 if tokens <= 16 else None
    # Last, because it tunes itself for a long time.
    for rows in [1] if machine.tiny else [1, 16]:
        yield f"time GemLite rows={rows}", time_gemlite, rows


def microseconds(machine: Machine, call: Call) -> dict[str, float] | None:
    """Medians: of a graph's replay after the L2 cache is overwritten, and of the host's share."""
    call()
    if machine.tiny:
        return None
    graph, _ = captured(call)
    filler = torch.empty(1 << 29, dtype=torch.uint8, device=machine.device)
    on_gpu, on_host = [], []
    for _ in range(30):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        filler.zero_()  # also keeps the GPU busy until the replay is queued
        start.record()
        graph.replay()
        end.record()
        before = time.perf_counter()
        call()
        on_host.append(1e6 * (time.perf_counter() - before))
        torch.cuda.synchronize()
        on_gpu.append(1e3 * start.elapsed_time(end))
    return {"gpu": statistics.median(on_gpu), "host": statistics.median(on_host)}


def race(
    machine: Machine, ours: Call, rivals: dict[str, Callable[[], Call]], target: float | None
) -> Result:
    times: dict[str, Any] = {"hf_quant": microseconds(machine, ours)}
    missing = {}
    for name, prepare in rivals.items():
        try:
            times[name] = microseconds(machine, prepare())
        except RuntimeError as error:  # not every card has every kernel
            missing[name] = str(error)
    speedups = {
        name: times[name]["gpu"] / times["hf_quant"]["gpu"] for name in rivals if times.get(name)
    }
    return {"microseconds": times, "speedup_over": speedups, "target": target, "missing": missing}


@torch.no_grad()
def time_linear(machine: Machine, fmt: Format, rows: int, target: float | None) -> Result:
    size, rows = (GROUP, min(rows, 20)) if machine.tiny else (8192, rows)
    weight = large_weight(Layout(fmt, size, size), machine.device)
    x = torch.randn(rows, size, dtype=BF16, device=machine.device)
    dense = torch.randn(size, size, dtype=BF16, device=machine.device)
    rivals = {"bf16": lambda: functools.partial(torch.nn.functional.linear, x, dense)}
    if fmt.weights == "int4" and fmt.group_size == GROUP:
        rivals["_weight_int4pack_mm"] = functools.partial(int4pack, x, size)
    return race(machine, lambda: linear(x, weight, backend="triton"), rivals, target)


def int4pack(x: torch.Tensor, size: int) -> Call:
    grid = torch.rand(size // GROUP, size, 2, dtype=BF16, device=x.device)
    if x.is_cpu:
        codes = torch.randint(16, (size, size), dtype=torch.int32)
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 8)
        return lambda: torch._weight_int4pack_mm_for_cpu(x, packed, GROUP, grid)
    codes = torch.randint(256, (size, size // 2), dtype=torch.uint8, device=x.device)
    packed = torch._convert_weight_to_int4pack(codes, 8)
    return lambda: torch._weight_int4pack_mm(x, packed, GROUP, grid)


@torch.no_grad()
def time_experts(machine: Machine, tokens: int, target: float | None) -> Result:
    """A whole block of Qwen3-30B-A3B. The rival is given sorted rows, and only multiplies."""
    experts, top_k, hidden, inner = (4, 2, 32, 16) if machine.tiny else (128, 8, 2048, 768)
    device, shapes = machine.device, [(2 * inner, hidden), (hidden, inner)]
    up, down = (large_weight(Layout(searched("int4"), *shape, experts), device) for shape in shapes)
    x = torch.randn(tokens, hidden, dtype=BF16, device=device)
    routing, ids = torch.rand(tokens, experts, dtype=BF16, device=device).topk(top_k)

    def grouped() -> Call:
        ends = ids.flatten().bincount(minlength=experts).cumsum(0).int()
        inputs = [torch.randn(ids.numel(), k, dtype=BF16, device=device) for _, k in shapes]
        stacks = [torch.randn(experts, *shape, dtype=BF16, device=device).mT for shape in shapes]
        return lambda: [torch._grouped_mm(*pair, ends) for pair in zip(inputs, stacks, strict=True)]

    def ours() -> torch.Tensor:
        return experts_block(x, up, down, ids, routing, "silu", "triton")

    return race(machine, ours, {"_grouped_mm": grouped}, target)


@torch.no_grad()
def time_gemlite(machine: Machine, rows: int) -> Result:
    machine.require_gpus()
    if not importlib.util.find_spec("gemlite"):
        raise Skip("GemLite is not installed")
    from gemlite.core import DType, GemLiteLinear

    size, device = 8192, machine.device
    layer = GemLiteLinear(
        4,
        group_size=GROUP,
        in_features=size,
        out_features=size,
        input_dtype=DType.FP16,
        output_dtype=DType.FP16,
    )
    grid = torch.rand(size * size // GROUP, 1, dtype=torch.float16, device=device)
    codes = torch.randint(16, (size, size), dtype=torch.uint8, device=device)
    layer.pack(codes, grid / 64, grid * 15, None)
    weight = large_weight(Layout(searched("int4", GROUP), size, size), device)
    x = torch.randn(rows, size, dtype=torch.float16, device=device)
    rivals = {"GemLite": lambda: functools.partial(layer, x)}
    return race(machine, lambda: linear(x, weight, backend="triton"), rivals, None)
