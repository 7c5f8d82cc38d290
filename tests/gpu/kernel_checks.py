"""Each kernel against the reference, with what the interpreter cannot show: real bfloat16,
inline assembly, subnormals, races, CUDA graphs and very large tensors."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from gpu.steps import (
    Machine,
    Result,
    Skip,
    Step,
    captured,
    compact,
    large_weight,
    require_close,
    searched,
    tolerance,
)
from hf_quant_kernels import Format, Layout, Request
from hf_quant_kernels.choose import find_kernel, forget_choices, size_class
from hf_quant_kernels.formats import FAMILIES
from hf_quant_kernels.formats.weight import round_values
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.ops.product import linear
from hf_quant_kernels.selfcheck import sample_arguments, to_device
from hf_quant_kernels.triton import launch, tiles, variants

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def kernel_steps(machine: Machine) -> Iterator[Step]:
    shape = (6, 80) if machine.tiny else (528, 4352)
    int4, w8a8 = searched("int4", 128), searched("int8", activations="int8")
    w4a8, stack = searched("int4", activations="int8"), 2 if machine.tiny else 8
    cases, row_counts = [], (1, 13) if machine.tiny else (1, 13, 30)
    for weights in ["int6"] if machine.tiny else FAMILIES:
        layout = Layout(searched(weights), *shape)
        cases += [
            ("dequantize", layout, FP32, 1),
            *(("linear", layout, BF16, m) for m in row_counts),
        ]
    dense, experts = Layout(int4, *shape), Layout(int4, *shape, stack)
    if not machine.tiny:  # the interpreter runs these in tests/kernels
        nvfp4 = Layout(searched("nvfp4"), *shape)
        cases += [("linear", nvfp4, dtype, rows) for dtype in (FP16, FP32) for rows in (7, 30)]
        cases += [("experts_block", replace(nvfp4, experts=stack), BF16, m) for m in (2, 48)]
    ragged = Layout(searched("int4", 16), shape[0] - 1, shape[1] - 3)
    cases += [("linear", dense, dtype, rows) for dtype in (FP16, FP32) for rows in (1, 7, 30)]
    cases += [("linear", dense, BF16, rows) for rows in (2, 61, 300)]
    if not machine.tiny:  # large enough for the tallest tiles
        tall = [Layout(searched(weights), 14336, 1024) for weights in ("int4", "int6")]
        cases += [("linear", layout, BF16, rows) for layout in tall for rows in (7, 13)]
    cases += [("linear", ragged, BF16, rows) for rows in (1, 13)]
    cases += [("linear", Layout(fmt, *shape), BF16, m) for fmt in (w8a8, w4a8) for m in (1, 130)]
    cases += [("experts_block", experts, BF16, rows) for rows in (2, 6 * stack)]
    cases += [("experts", replace(experts, format=w8a8), BF16, rows) for rows in (2, 6 * stack)]
    cases += [("input_gradient", each, BF16, 13) for each in (dense, experts)]
    cases += [("embedding", dense, BF16, 13)]
    cases += compact_cases(machine, shape, stack)
    cases += [(op, None, BF16, 300) for op in ("quant_gmm", "mx_quant_dequant", "mx_dequant")]
    for op, layout, dtype, rows in cases:
        stored = f"{layout.format} {layout.shape}" if layout else "-"
        name = f"kernel {op} {stored} {dtype} rows={rows}"
        yield name, compare, op, layout, dtype, rows
    for rows in (1, 13, 30):
        yield f"subnormals rows={rows}", subnormals, Layout(searched("mxfp4"), *shape), rows
    for rows in (20, 260):
        yield f"offsets past 2**31 rows={rows}", last_expert, rows
    default, default_experts = (replace(each, format=compact()) for each in (dense, experts))
    for op, layout, rows in [
        ("linear", default, 1),
        ("linear", default, 7),
        ("linear", default, 30),
        ("experts_block", default_experts, 48),
    ]:
        yield f"CUDA graph {op} rows={rows}", replay, op, layout, rows
    for op, layout, rows in [
        *(("linear", each, rows) for each in (dense, default) for rows in (1, 5)),
        ("linear", Layout(w8a8, *shape), 5),
        *(("experts_block", default_experts, rows) for rows in (2, 24)),
    ]:
        yield f"repeated {op} {layout.format} rows={rows}", repeated, op, layout, rows
    searches = [("int4", 64, False), ("int4", 100, True), ("int8", 4096, False)]
    for weights, size, whole_zeros in [*searches, ("fp6_e3m2", 4096, False)]:
        if size == 64 or not machine.tiny:
            yield f"kernel fit_grids {weights} size={size}", fitted, weights, size, whole_zeros
    yield "second GPU", second_gpu, dense


def compact_cases(
    machine: Machine, shape: tuple[int, int], stack: int
) -> list[tuple[str, Layout, torch.dtype, int]]:
    """Tiny sizes get only two, as the interpreter runs the others in tests/kernels."""
    dense, experts = Layout(compact(), *shape), Layout(compact(), *shape, stack)
    if machine.tiny:
        return [("linear", dense, BF16, rows) for rows in (1, 13)]
    odd = replace(dense, rows=shape[0] - 1, columns=shape[1] - 32)  # an odd number of groups
    others = [compact(f"int{bits}") for bits in (2, 3, 5, 6, 8)]
    others += [compact("int4", 16), compact("int4", 96), compact(activations="int8")]
    layouts = [dense, odd, *(Layout(fmt, *shape) for fmt in others)]
    cases = [("linear", layout, BF16, rows) for layout in layouts for rows in (1, 13, 30)]
    cases += [("linear", dense, dtype, rows) for dtype in (FP16, FP32) for rows in (7, 30, 300)]
    cases += [("linear", dense, BF16, rows) for rows in (61, 300)]
    cases += [("linear", Layout(compact(), 14336, 1024), BF16, rows) for rows in (7, 13)]
    cases += [("linear", replace(dense, columns=4096), BF16, rows) for rows in (7, 13)]
    cases += [("experts_block", experts, BF16, rows) for rows in (2, 6 * stack)]
    cases += [("input_gradient", dense, FP16, 13), ("input_gradient", experts, BF16, 13)]
    return [*cases, ("dequantize", odd, FP32, 1), ("embedding", odd, BF16, 13)]


def compare(
    machine: Machine, op: str, layout: Layout | None, dtype: torch.dtype, rows: int
) -> Result:
    if layout is None:
        request = Request(op, machine.device, dtype, size_class(rows))
        plan = tiles.plan_for(request, tiles.card_of(machine.device))
        arguments = variants.small_arguments(request, plan, variants.usual_settings(request))
    else:
        arguments = sample_arguments(op, layout, dtype, rows)
    kernel = find_kernel(op, machine.device, dtype, rows, layout, "triton")
    moved = [to_device(each, machine.device) for each in arguments]
    actual = kernel(*moved)
    if not all(torch.equal(kernel(*moved), actual) for _ in range(0 if machine.tiny else 20)):
        raise AssertionError("results vary from call to call")
    is_exact = layout is None or op in ("dequantize", "embedding")
    limit = 0 if is_exact else tolerance(dtype)
    return {"error": require_close(actual, OPERATIONS[op].reference(*arguments), limit)}


def subnormals(machine: Machine, layout: Layout, rows: int) -> Result:
    """The smallest MX scale is a subnormal float32."""
    x, weight, _ = sample_arguments("linear", layout, BF16, rows)
    x, weight = x * 2.0**100, weight._replace(scales=torch.zeros_like(weight.scales))
    kernel = find_kernel("linear", machine.device, BF16, rows, layout, "triton")
    actual = kernel(x.to(machine.device), to_device(weight, machine.device), None)
    expected = x.double() @ weight.values().flatten(1)[:, : layout.columns].double().T * 2.0**-127
    return {"error": require_close(actual, expected, tolerance(BF16))}


def last_expert(machine: Machine, rows: int) -> Result:
    """A stack of more than 2**31 words."""
    shape = (6, 70, 3) if machine.tiny else (8192, 16384, 130)
    layout = Layout(compact(), *shape)
    if not machine.tiny and torch.cuda.mem_get_info()[0] < 1.3 * layout.nbytes:
        raise Skip(f"needs {1.3 * layout.nbytes / 2**30:.0f} GiB of GPU memory")
    weight = large_weight(layout, machine.device)
    x = torch.randn(rows, layout.columns, dtype=BF16, device=machine.device)
    ids = torch.full((rows,), shape[2] - 1, device=machine.device)
    kernel = find_kernel("experts", machine.device, BF16, rows, layout, "triton")
    expected = OPERATIONS["linear"].reference(x, weight.expert(shape[2] - 1), None)
    return {"error": require_close(kernel(x, weight, ids, None), expected, tolerance(BF16))}


def replay(machine: Machine, op: str, layout: Layout, rows: int) -> Result:
    """The graph must follow new inputs, and new routing."""
    machine.require_gpus()
    arguments = [
        to_device(each, machine.device) for each in sample_arguments(op, layout, BF16, rows)
    ]
    kernel = find_kernel(op, machine.device, BF16, rows, layout, "triton")
    graph, result = captured(lambda: kernel(*arguments))
    arguments[0].neg_()
    if op == "experts_block":
        arguments[3].add_(1)
    graph.replay()
    return {"error": require_close(result, kernel(*arguments), 0)}


@torch.no_grad()
def repeated(machine: Machine, op: str, layout: Layout, rows: int) -> Result:
    """A bound call, on another stream and with other tensors, gives the first call's very bits."""
    machine.require_gpus()
    if not launch.can_skip_dispatch():
        raise Skip("calls are not bound here")
    call = {"linear": linear, "experts_block": experts_block}[op]
    arguments = sample_arguments(op, layout, BF16, rows)
    forget_choices()
    first = call(*to_device(arguments, machine.device), "triton")
    refuse = AssertionError("a repeated call took the checked path")
    with (
        mock.patch.object(launch.Launcher, "launch", side_effect=refuse),
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        copies = [to_device(arguments, machine.device) for _ in range(3)]
        later = torch.stack([call(*each, "triton") for each in copies]).cpu()
    require_close(later, first.expand_as(later), 0)
    return {"error": require_close(first, OPERATIONS[op].reference(*arguments), tolerance(BF16))}


def fitted(machine: Machine, weights: str, size: int, whole_zeros: bool) -> Result:
    """Near ties let two correct searches pick different grids, so their errors are compared."""
    fmt = Format.of(weights)
    groups = torch.randn(3 if machine.tiny else 67, 5, size, device=machine.device)
    importance = torch.randn(5, size, device=machine.device).exp()
    arguments = groups, importance, fmt, ((1, 1), (0.9, 0.95), (0.97, 0.9)), 2, whole_zeros

    def squared_error(kernel: Any) -> torch.Tensor:
        scale, offset = (each.unsqueeze(-1) for each in kernel(*arguments))
        rounded = round_values((groups - offset) / scale, fmt) * scale + offset
        return ((rounded - groups).square() * importance).sum()

    kernel = find_kernel("fit_grids", machine.device, FP32, len(groups), None, "triton")
    expected = squared_error(OPERATIONS["fit_grids"].reference)
    return {"error": require_close(squared_error(kernel), expected, 1e-3)}


def second_gpu(machine: Machine, layout: Layout) -> Result:
    machine.require_gpus(2)
    return compare(machine._replace(device=torch.device("cuda:1")), "linear", layout, BF16, 13)
