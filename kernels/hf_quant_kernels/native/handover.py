"""Handing many tokens to PyTorch's matrix product, where it has instructions that our build lacks.

The library decodes a panel of rows at a time, and PyTorch multiplies by it. The choice follows from
the processor and the build, and never from a timing, so results repeat on one machine.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import PackedWeight
from ..tiling import rows_by_expert
from . import bindings
from .kernels import NativeKernels

# PyTorch rearranges the activations for each panel, so smaller panels are slower.
PANEL_WEIGHTS = 1 << 21
ALWAYS_KEPT_TOKENS = 64  # no rule hands over so few


class Handover(NamedTuple):
    dtype: torch.dtype  # of PyTorch's product
    # Up to this many tokens, decoding into memory costs more than PyTorch gains. It is a power of
    # two, so that it lies between two of the chooser's size classes.
    most_kept_tokens: int


@functools.cache
def on_this_machine(isa: str, dtype: torch.dtype) -> Handover | None:
    """What this build hands over on this machine, for a model of this dtype."""
    if not _pytorch_multiplies_bfloat16():
        dtype = torch.float32
    has = {**torch.cpu.get_capabilities(), "amd": bindings.processor_has(("amd",))}
    # PyTorch lists AMX even where the operating system does not allow its use.
    has["amx_bf16"] = dtype is torch.bfloat16 and bindings.processor_has(("amx-bf16",))
    return rule(isa, dtype, has, sys.platform)


def _pytorch_multiplies_bfloat16() -> bool:
    """PyTorch's quick bfloat16 product is oneDNN's, which a build may lack and a user may limit."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def rule(isa: str, dtype: torch.dtype, has: Mapping[str, Any], system: str) -> Handover | None:
    """`has` holds the processor's features, as `torch.cpu.get_capabilities` names them."""
    is_bfloat16 = dtype is torch.bfloat16
    if system == "darwin" and has.get("neon"):  # Accelerate runs float32 on Apple's matrix unit
        return Handover(torch.float32, 128)
    if is_bfloat16 and has.get("bf16"):  # this is Arm's name for its bfloat16 instructions
        return Handover(dtype, 128)
    if is_bfloat16 and has.get("amx_bf16") and isa != "amx":
        return Handover(dtype, 64)
    # Intel's processors run the bfloat16 instructions no faster than the float32 ones.
    if is_bfloat16 and has.get("avx512_bf16") and has["amd"] and isa != "avx512_bf16":
        return Handover(dtype, 128 if isa.startswith("avx512") else 64)
    if isa == "baseline" and has.get("avx2"):
        return Handover(torch.float32, 64)
    # PyTorch's float32 product gains from AVX-512 on Intel's processors alone.
    if isa == "avx2" and has.get("avx512_f") and not has["amd"]:
        return Handover(torch.float32, 128)
    return None


class HandingKernels:
    """The native products, with many tokens of one matrix handed over."""

    def __init__(self, native: NativeKernels, handover: Handover) -> None:
        self._native, self._handover = native, handover

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        dtype, most_kept_tokens = self._handover
        if len(x) <= most_kept_tokens:
            return self._native.linear(x, weight, bias)
        layout = weight.layout
        out, inputs = x.new_empty(len(x), layout.rows), x.to(dtype)
        step = max(1, PANEL_WEIGHTS // layout.columns)
        # All panels share their room, since fresh pages take longer to map than to fill.
        room = inputs.new_empty(min(step, layout.rows), layout.columns)
        for first in range(0, layout.rows, step):
            rows = slice(first, first + step)
            packed = weight.select_rows(rows)
            panel = self._native.decode_into(room[: packed.layout.rows], packed)
            own_bias = None if bias is None else bias[rows].to(dtype)
            out[:, rows] = torch.nn.functional.linear(inputs, panel, own_bias)
        return out

    head = linear

    def experts(
        self, x: Tensor, weight: PackedWeight, expert_ids: Tensor, bias: Tensor | None
    ) -> Tensor:
        if len(expert_ids) <= self._handover.most_kept_tokens * len(weight.qweight):
            return self._native.experts(x, weight, expert_ids, bias)
        out, repeat = x.new_zeros(len(expert_ids), weight.layout.rows), len(expert_ids) // len(x)
        for expert, rows in rows_by_expert(expert_ids, len(weight.qweight)):
            own_bias = None if bias is None else bias[expert]
            out[rows] = self.linear(x[rows // repeat], weight.expert(expert), own_bias)
        return out
