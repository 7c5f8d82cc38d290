"""The host's time and launches for each call, through Triton's real launcher on a stand-in driver.

    python benchmarks/gpu/host_time.py

Needs a C compiler, and no GPU. Tensors are on the CPU and no kernel runs, so the times leave out
what NVIDIA's driver and PyTorch's CUDA allocator would add.
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
import torch
import triton

from support import stand_in_driver

CALLS, TURNS = 200, 50
BF16 = torch.bfloat16
Case = tuple[str, Callable[[], Any], Callable[[], Any]]  # a name, a mode to enter, and the call


def cases() -> Iterator[Case]:
    from gpu.steps import compact
    from hf_quant import HfQuantConfig, quantize
    from hf_quant_kernels import Layout, PackedWeight
    from hf_quant_kernels.ops.experts_block import experts_block

    layer = quantize(torch.nn.Linear(4096, 4096, bias=False, dtype=BF16), HfQuantConfig())
    layer.backend, bind = "triton", functools.partial

    def inputs(rows: int) -> torch.Tensor:
        return torch.zeros(rows, 1, 4096, dtype=BF16)

    yield "nn.Identity, as a yardstick", torch.no_grad, bind(torch.nn.Identity(), inputs(1))
    for rows in (1, 2, 8, 16, 128):
        yield f"Linear, rows={rows}", torch.no_grad, bind(layer, inputs(rows))
    for rows in (1, 16, 128):
        x = inputs(rows).requires_grad_()
        yield f"Linear that needs a gradient, rows={rows}", torch.enable_grad, bind(layer, x)
    autocast = bind(torch.autocast, "cpu", BF16)
    yield "Linear under autocast, rows=1", autocast, bind(layer, inputs(1))
    yield "The same with a gradient", autocast, bind(layer, inputs(1).requires_grad_())
    weight = layer.packed()
    arguments = inputs(1), None, None, *weight.tensors, weight.layout.key, "linear", "triton"
    compiled = bind(torch.ops.hf_quant.packed_product_inference.default, *arguments)
    yield "Linear as a compiled graph calls it, rows=1", torch.no_grad, compiled
    shapes = (1536, 2048, 128), (2048, 768, 128)  # Qwen3-30B-A3B
    up, down = (PackedWeight.empty(Layout(compact(), *shape), "cpu") for shape in shapes)
    routed = torch.arange(8)[None], torch.ones(1, 8, dtype=BF16)
    x = torch.zeros(1, 2048, dtype=BF16)
    block = bind(experts_block, x, up, down, *routed, "silu", "triton")
    yield "Experts block, one token", torch.no_grad, block


def microseconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / CALLS


def measure() -> None:
    stand_in_driver.activate()
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Triton {triton.__version__}")
    print(f"The best and the median of {TURNS} turns of {CALLS} calls")
    listed, launches = list(cases()), {}
    times: dict[str, list[float]] = {name: [] for name, _, _ in listed}
    for _ in range(1 + TURNS):  # the cases take turns, so that a busy spell affects them alike
        for name, mode, call in listed:
            before = stand_in_driver.launches()
            with mode():
                times[name].append(microseconds(call))
            launches[name] = (stand_in_driver.launches() - before) / CALLS
    for name, (_, *turns) in times.items():  # the first turn compiles the kernels
        best, median = min(turns), statistics.median(turns)
        print(f"{name:46}{best:6.1f}{median:6.1f} us{launches[name]:3g} launches")


def main() -> int:
    if sys.argv[1:] == ["--child"]:
        measure()
        return 0
    with tempfile.TemporaryDirectory() as folder:
        environment = stand_in_driver.environment_with_driver(Path(folder))
        return subprocess.run([sys.executable, __file__, "--child"], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
