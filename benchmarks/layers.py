"""One 4096 x 4096 layer on the CPU. Each rival rotates through copies that overflow the cache."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from timing import print_table, race
from torch import Tensor, nn

import hf_quant
from hf_quant_kernels.formats import FAMILIES
from hf_quant_kernels.native import bindings
from hf_quant_kernels.native.kernels import NativeKernels

SIZE = 4096
ROTATED_BYTES = 160 * 2**20
Layer = Callable[[Tensor], Any]


def rotating(weight: Any, nbytes: int, call: Callable[[Any, Tensor], Any] | None = None) -> Layer:
    copies = itertools.cycle([copy.deepcopy(weight) for _ in range(ROTATED_BYTES // nbytes + 1)])
    return lambda x: call(next(copies), x) if call else next(copies)(x)


def float_layer(dtype: torch.dtype = torch.bfloat16) -> nn.Linear:
    return nn.Linear(SIZE, SIZE, bias=False, dtype=dtype)


def packed_layer(weights: str, **settings: Any) -> Any:
    config = hf_quant.HfQuantConfig(weights, backend="native", **settings)
    return hf_quant.quantize(float_layer(), config)


def ours(weights: str, **settings: Any) -> Layer:
    layer = packed_layer(weights, **settings)
    return rotating(layer, hf_quant.report(layer).nbytes)


def floats() -> dict[str, Layer]:
    wide = rotating(float_layer(torch.float32), 4 * SIZE**2)
    return {"float32": lambda x: wide(x.float()), "bf16": rotating(float_layer(), 2 * SIZE**2)}


def aten_int4() -> Layer:
    """torchao and quanto both run their int4 layers on this one kernel of PyTorch's."""
    aten = torch.ops.aten
    codes = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (SIZE, SIZE)).int(), 1)
    grid = torch.rand(SIZE // 64, SIZE, 2).bfloat16()
    return rotating(
        (codes, grid),
        SIZE**2 // 2,
        lambda w, x: aten._weight_int4pack_mm_for_cpu(x, w[0], 64, w[1]),
    )


def int4_peers() -> dict[str, Layer]:
    import bitsandbytes

    nf4 = bitsandbytes.nn.Linear4bit(SIZE, SIZE, False, torch.bfloat16, quant_type="nf4").to("cpu")
    return {"torchao, quanto": aten_int4(), "bitsandbytes": rotating(nf4.eval(), SIZE**2 // 2)}


def measure(layers: dict[str, Layer], rows: int, turns: int = 9) -> dict[str, float]:
    """Milliseconds for bfloat16 input. With only a few turns, long calls differ by 20%."""
    x = torch.randn(rows, SIZE).bfloat16()
    calls = {name: lambda layer=layer: layer(x) for name, layer in layers.items()}
    seconds = race(calls, turns)
    return {name: 1e3 * each for name, each in seconds.items()}


def int4_table() -> None:
    layers = {
        "int4": ours("int4"),
        "W4A8": ours("int4", activations="int8"),
        **int4_peers(),
        **floats(),
    }
    table = []
    for rows in (1, 16, 512):
        times = measure(layers, rows)
        table.append(
            [
                rows,
                *times.values(),
                *(times["torchao, quanto"] / times[name] for name in ("int4", "W4A8")),
            ]
        )
    print_table(
        "int4, milliseconds", ["Rows", *layers, "int4's speed-up over torchao", "W4A8's"], table
    )


def formats_table() -> None:
    packed = {name: packed_layer(name) for name in FAMILIES}
    sizes = {name: hf_quant.report(layer).nbytes for name, layer in packed.items()}
    layers = {**floats(), **{name: rotating(layer, sizes[name]) for name, layer in packed.items()}}
    memory = torch.ones(2 * ROTATED_BYTES // 4)
    first = measure({**layers, "read": lambda _: memory.sum()}, 1)
    bandwidth = memory.nbytes / first["read"]
    counts = (2, 4, 16, 128, 512, 4096)
    columns = [first, *(measure(layers, rows) for rows in counts[:-1])]
    if columns[-1]["bf16"] > 2 * columns[-1]["float32"]:
        del layers["bf16"]  # without bf16 instructions, 4,096 rows take many seconds
    columns.append(measure(layers, counts[-1]))
    table = [
        [
            name,
            f"{sizes[name] / first[name] / bandwidth:.0%}" if name in sizes else None,
            *(each.get(name) for each in columns),
        ]
        for name in first
        if name != "read"
    ]
    header = ["Format", f"1 row, of {bandwidth / 1e6:.1f} GB/s", "1 row", *counts]
    print_table("Every format, milliseconds", header, table)


def int8_table(rows: int = 512) -> None:
    weight = torch.randint(-128, 128, (SIZE, SIZE), dtype=torch.int8)
    x8, scale, ends = weight[:rows].clone(), torch.rand(1, SIZE), torch.tensor([rows])

    def grouped(w: Tensor, _: Tensor) -> Tensor:
        return hf_quant.ops.quant_gmm(x8, w[None], scale, group_list=ends, backend="native")

    layers = {
        "W8A8 layer": ours("int8", activations="int8"),
        "quant_gmm": rotating(weight, SIZE**2, grouped),
        "quant_gmm, transposed weight": rotating(weight.T, SIZE**2, grouped),
        "torch._int_mm": rotating(weight.T, SIZE**2, lambda w, _: torch._int_mm(x8, w)),
        "float32": floats()["float32"],
    }
    print_table(
        f"int8 products, {rows} rows, milliseconds",
        list(layers),
        [list(measure(layers, rows).values())],
    )


def instruction_sets_table() -> None:
    weight, layers = packed_layer("int4").packed(), {}
    for isa, path in bindings.runnable_builds().items():
        kernel = NativeKernels(bindings.open_library(path)).linear
        layers[isa] = rotating(
            weight, weight.layout.nbytes, lambda w, x, kernel=kernel: kernel(x, w, None)
        )
    table = [[rows, *measure(layers, rows).values()] for rows in (1, 16, 512)]
    print_table("The int4 kernel by instruction set, milliseconds", ["Rows", *layers], table)
