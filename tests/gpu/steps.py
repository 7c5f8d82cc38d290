"""What the checks in this folder and the timings in benchmarks/gpu share."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from hf_quant_kernels import Format, Layout, PackedWeight
from hf_quant_kernels.formats import FAMILIES
from hf_quant_kernels.samples import random_weight

Result = dict[str, Any]
Step = tuple[Any, ...]  # a name, a function of the machine, and its other arguments


class Skip(Exception):
    """The step cannot run on this machine."""


def _go_ahead() -> None:
    """A step that runs by itself has no other to wait for."""


class Machine(NamedTuple):
    device: torch.device
    tiny: bool
    # After this returns, no other step runs until the caller ends, so the caller can time things.
    wait_for_turn: Callable[[], None] = _go_ahead

    def require_gpus(self, count: int = 1) -> None:
        if torch.cuda.device_count() < count:
            raise Skip(f"needs {count} GPU(s)")


def searched(weights: str, group_size: int | None = None, **settings: Any) -> Format:
    """The format as the default method stores it: with a column scale, unless it is fixed."""
    return Format.of(weights, group_size, column_scale=not FAMILIES[weights].is_fixed, **settings)


def compact(weights: str = "int4", group_size: int = 32, **settings: Any) -> Format:
    """A searched format with compact scales. Without arguments it is the default format."""
    return searched(weights, group_size, symmetric=False, scale_dtype="compact", **settings)


def large_weight(layout: Layout, device: torch.device) -> PackedWeight:
    """Random codes made on the device. All rows have the same scales."""
    row = random_weight(replace(layout, rows=1, experts=None), torch.Generator().manual_seed(0))
    parts = [
        None if part is None else part.to(device).expand(shape).contiguous()
        for part, shape in zip(row.tensors, layout.shapes, strict=True)
    ]
    parts[0].random_(-(1 << 31), 1 << 31)
    return PackedWeight.of(layout, parts)


def require_close(actual: Tensor, expected: Tensor, limit: float) -> float:
    """The relative error, which must not pass `limit`."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = float((actual - expected).norm() / expected.norm())
    if actual.shape != expected.shape or not error <= limit:
        raise AssertionError(f"relative error {error:.3g}, over {limit:.3g}")
    return error


def tolerance(dtype: torch.dtype) -> float:
    return 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps


@contextlib.contextmanager
def fused_calls(least: int) -> Iterator[list[int]]:
    """Lists the number of tokens of each call that a model's fused layers run on Triton. Raises if
    there are too few. A CUDA graph's replays make none, and first-use comparisons do not count."""
    from hf_quant.fusion import preparing
    from hf_quant_kernels.triton.layers import CapturedLayers

    calls, run = [], CapturedLayers.__call__

    def spy(layers: Any, x: Tensor, *rest: Any) -> Tensor:
        out = run(layers, x, *rest)
        if not preparing._is_comparing.get():
            calls.append(x.shape[:2].numel())
        return out

    with mock.patch.object(CapturedLayers, "__call__", spy):
        yield calls
    if len(calls) < least:
        raise AssertionError(f"the layers ran fused {len(calls)} times, not {least}")


def captured(call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A CUDA graph of `call`, and the result that each replay overwrites."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        call()
        side.synchronize()
        # `torch.cuda.graph` would also collect garbage, which takes longer than most timings.
        graph.capture_begin()
        result = call()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(side)
    return graph, result
