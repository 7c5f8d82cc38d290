"""Compile what the launchers pick for a GPU that is not here, and read the machine code."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_quant.methods.whole_stack import rules_for
from hf_quant_kernels import Layout, PackedWeight, Request
from hf_quant_kernels.choose import size_class
from hf_quant_kernels.triton import launch, operations, tiles, variants
from hf_quant_kernels.triton.search import StackSearch

# A card of each architecture: its processors, and the shared memory that one program may have.
TARGETS = {
    "sm_75": (40, 64 << 10),
    "sm_80": (108, 163 << 10),
    "sm_86": (82, 99 << 10),
    "sm_89": (128, 99 << 10),
    "sm_90": (132, 227 << 10),
    "sm_100": (148, 227 << 10),
    "sm_120": (170, 99 << 10),
    "gfx942": (304, 64 << 10),
}
MATRIX = re.compile(r"[HI]G?MMA|UTC[HI]MMA|v_mfma")
LOAD = re.compile(r"LDG|(global|buffer)_load")
WIDE_ACCESS = re.compile(r"(LDG|STG).*\.128|(global|buffer)_(load|store).*x4")


@dataclass
class Compiled:
    """One launch, compiled."""

    name: str
    constants: dict[str, Any]
    threads: int
    registers: int
    spilled: int
    shared: int
    instructions: list[str]
    loop: list[str]  # the longest loop
    ir: str

    @property
    def has_matrix_instructions(self) -> bool:
        return any(MATRIX.match(each) for each in self.instructions)

    @property
    def widest_load(self) -> int:
        """In bits, from global memory. AMD's compiler scatters a loop, so all code counts there."""
        is_amd = "s_endpgm" in self.instructions
        return max(_load_width(each) for each in (self.instructions if is_amd else self.loop))

    @property
    def moves_128_bits(self) -> bool:
        return any(WIDE_ACCESS.match(each) for each in self.instructions)

    @property
    def per_weight(self) -> float:
        """Instructions that threads issue in the loop, for each weight that it decodes."""
        weights = self.constants["OUTPUTS"] * self.constants["COLUMNS"]
        return len(self.loop) * self.threads / weights

    def whole_per_weight(self, columns: int) -> float:
        """The same for the whole kernel, on rows of this length. What lies outside the loop counts
        once, on both sides of every branch. The padding at the end never runs."""
        steps = -(-columns // self.constants["COLUMNS"])
        once = sum(not each.startswith("NOP") for each in self.instructions) - len(self.loop)
        return (once + steps * len(self.loop)) * self.threads / self.constants["OUTPUTS"] / columns


def _load_width(instruction: str) -> int:
    if not LOAD.match(instruction):
        return 0
    if re.search(r"\.128|x4", instruction):
        return 128
    return 64 if re.search(r"\.64|x2", instruction) else 32


class AbsentDriver:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, target: str) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        if self.target.startswith("gfx"):
            return GPUTarget("hip", self.target, 64)
        return GPUTarget("cuda", int(self.target[3:]), 32)

    def get_current_device(self) -> int:
        return list(TARGETS).index(self.target)  # Triton keeps its kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


@contextlib.contextmanager
def compiling_for(target: str) -> Iterator[list[Compiled]]:
    """Inside, nothing runs. Afterwards, the list holds each launch, compiled."""
    triton.runtime.driver.set_active(AbsentDriver(target))
    compiled: list[Compiled] = []
    with (
        mock.patch.object(operations, "card_of", lambda device: card(target)),
        launch.recording() as launches,
    ):
        yield compiled
    for launcher, grid, arguments in launches:
        compiled.append(_inspect(launcher.compile(grid, arguments), launcher.constants))


def card(target: str) -> tiles.Card:
    return tiles.Card(target, TARGETS[target][0])


def compile_request(
    target: str,
    op: str,
    layout: Layout | None,
    dtype: torch.dtype,
    rows: int,
    settings: variants.Settings = None,
) -> list[Compiled]:
    """Every launch of one call, with arguments of the real size that hold no memory."""
    request = Request(op, torch.device("meta"), dtype, size_class(rows), layout)
    plan = tiles.plan_for(request, card(target))
    settings = settings or variants.usual_settings(request)
    if layout is None:
        arguments = variants.small_arguments(request, plan, settings)
    else:
        arguments = _arguments(op, layout, dtype, rows, settings)
    with compiling_for(target) as launches:
        operations.build(request, plan, settings)(*arguments)
    return launches


def compile_search(target: str, layout: Layout, dtype: torch.dtype) -> list[Compiled]:
    """Every launch that quantizes a stack. Each result is read back at the end, which meta tensors
    do not allow, so this stack has memory."""
    stack = torch.empty(layout.shape, dtype=dtype)
    kernels = StackSearch(
        stack.device, layout, rules_for(layout.format, portable=False), card(target)
    )
    with compiling_for(target) as launches:
        grids = kernels.fit(stack, ((1.0, 1.0),), 2)
        kernels.plain_errors(stack, [1.0])
        kernels.store(stack, grids, PackedWeight.empty(layout, stack.device))
    return launches


def _arguments(op: str, layout: Layout, dtype: torch.dtype, rows: int, settings: Any) -> Any:
    def empty(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def packed(layout: Layout) -> PackedWeight:
        return PackedWeight.empty(layout, "meta")

    x, weight, ids = empty(rows, layout.columns), packed(layout), empty(rows, dtype=torch.int64)
    if op == "experts_block":
        down = packed(Layout.from_key(settings.down))
        return x, weight, down, ids.view(-1, 1), empty(rows, 1), settings.gate
    return {
        "linear": (x, weight, None),
        "experts": (x, weight, ids, None),
        "input_gradient": (empty(rows, layout.rows), weight, ids if layout.experts else None),
        "embedding": (ids, weight, dtype),
        "dequantize": (weight, dtype),
    }[op]


_read: dict[str, tuple[int, int, str]] = {}


def _inspect(kernel: Any, constants: dict[str, Any]) -> Compiled:
    if kernel.hash not in _read:
        _read[kernel.hash] = (_read_amd if "amdgcn" in kernel.asm else _read_nvidia)(kernel)
    registers, spilled, listing = _read[kernel.hash]
    metadata = kernel.metadata
    threads = metadata.num_warps * metadata.target.warp_size
    return Compiled(
        *(kernel.name, constants, threads, registers, spilled, metadata.shared),
        *(*_parse(listing), kernel.asm["ttir"]),
    )


def _read_nvidia(kernel: Any) -> tuple[int, int, str]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        listing = subprocess.run(
            [tools.nvdisasm.path, "-c", "-ndf", file.name],
            text=True,
            capture_output=True,
            check=True,
        ).stdout
    listing = re.sub(r"/\*.*?\*/|@!?U?P\w+", "", listing)
    return _number("REG:", usage), _number("STACK:", usage), listing


def _read_amd(kernel: Any) -> tuple[int, int, str]:
    text = kernel.asm["amdgcn"]
    listing = re.sub(r";.*", "", text.split(".amdhsa_kernel")[0])
    return _number(".vgpr_count:", text), _number(".vgpr_spill_count:", text), listing


def _number(label: str, text: str) -> int:
    return int(text.split(label)[1].split()[0])


def _parse(listing: str) -> tuple[list[str], list[str]]:
    """All opcodes, and those that the longest backward branch spans."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loop: list[str] = []
    for line in filter(None, map(str.strip, listing.splitlines())):
        if line.endswith(":"):
            labels[line[:-1]] = len(opcodes)
        elif not line.startswith((".", "//")):
            opcodes.append(line.split()[0])
            target = re.search(r"(?:BRA|s_c?branch).*?(\.L\w+)", line)
            if target and target[1] in labels:
                loop = max(loop, opcodes[labels[target[1]] :], key=len)
    return opcodes, loop
