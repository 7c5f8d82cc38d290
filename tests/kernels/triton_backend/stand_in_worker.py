"""Makes calls through Triton's real compiler and launcher, on CPU tensors and a stand-in driver,
and prints what the driver received as JSON. `test_stand_in_driver.py` starts it."""

import ctypes
import json
import re
from pathlib import Path
from unittest import mock

import torch
import triton

from hf_quant_kernels import Format, Layout
from hf_quant_kernels.blocks import (
    CacheSpan,
    DecoderLayer,
    Heads,
    KeyValueBuffer,
    Mlp,
    Norm,
    Positions,
    Projection,
    Scoring,
)
from hf_quant_kernels.choose import forget_choices
from hf_quant_kernels.ops.blocks import FusedLayers
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.ops.product import linear
from hf_quant_kernels.samples import Sampler
from hf_quant_kernels.selfcheck import sample_arguments, tensors_in
from hf_quant_kernels.triton import launch
from support.stand_in_driver import activate

INT4, BF16 = Format.of("int4", column_scale=True), torch.bfloat16
kernels, received = {}, []


def note_kernel(module, function, name, files, digest):
    ptx = Path(files[f"{name}.ptx"]).read_text()
    kernels[function] = name, digest, re.findall(r"\.param \.[ub](32|64)", ptx.split(".entry")[1])


@ctypes.CFUNCTYPE(
    None,
    ctypes.c_size_t,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_size_t,
    ctypes.POINTER(ctypes.c_void_p),
)
def observe(function, grid, stream, parameters):
    name, digest, widths = kernels[function]
    types = [ctypes.c_int32 if width == "32" else ctypes.c_uint64 for width in widths]
    values = [kind.from_address(parameters[i]).value for i, kind in enumerate(types)]
    received.append((name, digest, grid[:3], stream, list(zip(widths, values, strict=True))))


def launches_of(call, arguments):
    """Each launch. Addresses are replaced by names, which are the same from call to call."""
    received.clear()
    allocated, new_empty = [], torch.Tensor.new_empty

    def allocate(*given, **keywords):  # keeps each tensor alive, so that no address is used twice
        allocated.append(new_empty(*given, **keywords))
        return allocated[-1]

    with (
        mock.patch.object(torch.Tensor, "new_empty", allocate),
        mock.patch.object(
            launch.Launcher, "launch", autospec=True, side_effect=launch.Launcher.launch
        ) as checked,
    ):
        out = call(*arguments, "triton")
    names = {tensor.data_ptr(): f"input {i}" for i, tensor in enumerate(tensors_in(arguments))}
    names |= {0: "null", out.data_ptr(): "result"}

    def named(width, value):
        return value if width == "32" else names.setdefault(value, f"scratch {len(names)}")

    launches = [(*head, [named(*each) for each in values]) for *head, values in received]
    return {"launches": launches, "shape": out.shape, "is_replay": not checked.called}


def both_ways(call, op, layout, rows, change=lambda arguments: arguments):
    def arguments():
        return sample_arguments(op, layout, BF16, rows)

    forget_choices()
    with mock.patch.object(launch, "TESTED_VERSIONS", ()):
        launches_of(call, arguments())
        dispatched = launches_of(call, change(arguments()))
    forget_choices()
    launches_of(call, arguments())
    return {"dispatched": dispatched, "repeated": launches_of(call, change(arguments()))}


def misaligned(arguments):
    x, *rest = arguments
    return torch.empty(x.numel() + 1, dtype=x.dtype)[1:].view_as(x), *rest


def needing_a_gradient(arguments):
    return arguments[0].requires_grad_(), *arguments[1:]


def layers_both_ways():
    """Three Llama layers, with float weights, which compile quickest."""
    make, cpu = Sampler(BF16, 1), torch.device("cpu")

    def layer():
        q, k, v, o, gate, up, down = (Projection(make.normal(32, 32)) for _ in range(7))
        norms = [Norm(make.normal(32), 1e-6) for _ in range(2)]
        mlp = Mlp((gate, up), down, "silu")
        return DecoderLayer(
            norms[0], (q, k, v), Heads(2, 2, 16), Scoring(0.25), o, None, norms[1], mlp, None
        )

    x, layers = make.normal(1, 1, 32), [layer() for _ in range(3)]
    positions = [Positions(make.normal(1, 1, 16), make.normal(1, 1, 16), None, False)] * 3
    kind = layers[0].buffer_kind(1, BF16, cpu)

    def launches():
        fused = FusedLayers(layers, x, "triton")
        # Triton would compile the first call's kernels for a length of 1, and for multiples of 16.
        for capacity, end in ((16, 1), (77, 35)):
            spans = [CacheSpan(KeyValueBuffer.empty(kind, capacity), end // 9, end) for _ in layers]
            seen = launches_of(
                lambda x, _, *rest: fused(x, *rest[:2]), (x, layers, positions, spans)
            )
        # A replay's layers share their scratch memory; test_layers.py shows that they may.
        for *_, values in seen["launches"]:
            values[:] = ["scratch" if str(each).startswith("scratch") else each for each in values]
        return seen

    with mock.patch.object(launch, "TESTED_VERSIONS", ()):
        dispatched = launches()
    return {"dispatched": dispatched, "repeated": launches()}


def main():
    activate(observe)
    triton.knobs.runtime.kernel_load_end_hook.add(note_kernel)
    dense, stack = Layout(INT4, 64, 512), Layout(INT4, 64, 128, 4)
    cases = {
        "one row": (linear, "linear", dense, 1),
        "several rows": (linear, "linear", dense, 5),
        "no bias": (linear, "linear", dense, 5, lambda arguments: (*arguments[:2], None)),
        "sixteen rows": (linear, "linear", dense, 16),
        "gradient": (linear, "linear", dense, 5, needing_a_gradient),
        "misaligned": (linear, "linear", dense, 5, misaligned),
        "experts": (experts_block, "experts_block", stack, 2),
    }
    calls = {name: both_ways(*case) for name, case in cases.items()}
    print(json.dumps(calls | {"three layers": layers_both_ways()}))


if __name__ == "__main__":
    main()
