"""Which kernel runs, and with which tile: a small table by architecture and number of rows.

The entries follow from register, shared memory and instruction counts. None has been timed.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..formats import Layout
from ..implementation import Request
from .code import Code, rounds_safely


class Card(NamedTuple):
    """What the choice needs to know of a GPU."""

    architecture: str  # "sm_90", "gfx942"
    processors: int

    @property
    def family(self) -> str:
        if self.architecture.startswith("gfx"):
            return "amd"
        major = int(self.architecture[3:]) // 10
        return "turing" if major < 8 else "hopper" if major == 9 else "ampere"


INTERPRETER = Card("sm_90", 2)


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(properties.gcnArchName.split(":")[0], properties.multi_processor_count)
    return Card(f"sm_{properties.major}{properties.minor}", properties.multi_processor_count)


@dataclass(frozen=True)
class Plan:
    """One way to run a request. Requests with equal plans and formats share compiled code."""

    kernel: str  # "one_row", "many_rows", "integer", "gradient", "dense" or "elementwise"
    rows: int = 1  # the tile: rows of input, by rows of the weight, by its columns
    outputs: int = 0
    columns: int = 0
    warps: int = 4
    stages: int = 1
    parts: int = 1  # of K, summed in order by a second launch
    route: str = "dense"  # or "ids", or "counts" after a sort; see `routing.find_rows`
    held: int = 1  # see `Feed`


# By the tile's rows: outputs, columns, warps, stages.
MANY_ROWS = {
    "hopper": {16: (64, 256, 4, 3), 32: (64, 128, 4, 4), 64: (64, 128, 4, 3)},
    "ampere": {16: (64, 256, 4, 3), 32: (64, 128, 4, 3), 64: (64, 128, 4, 3)},
    "turing": {16: (32, 128, 8, 1)},
    "amd": {16: (64, 128, 4, 2), 32: (64, 128, 4, 2), 64: (64, 128, 4, 2)},
}
INTEGER = {
    "hopper": {16: (32, 256, 4, 4), 64: (64, 128, 4, 4), 128: (128, 128, 8, 3)},
    "ampere": {16: (32, 256, 4, 4), 64: (64, 128, 4, 3), 128: (128, 64, 8, 4)},
    "turing": {16: (64, 32, 4, 1), 64: (64, 32, 8, 1)},
    "amd": {16: (64, 128, 4, 2), 64: (64, 128, 4, 2), 128: (128, 128, 8, 2)},
}
GRADIENT = {
    "hopper": {16: (32, 128, 4, 2), 64: (32, 128, 8, 2)},
    "ampere": {16: (32, 128, 4, 2), 64: (32, 128, 8, 2)},
    "turing": {16: (16, 64, 4, 1)},
    "amd": {16: (32, 128, 4, 2), 64: (32, 128, 4, 2)},
}
HELD = {"hopper": 1, "ampere": 2, "turing": 1, "amd": 2}
LAST_FUSED_ROWS = {"hopper": 256, "ampere": 256, "turing": 4, "amd": 256}
MOST_PARTS = 8


def plan_for(request: Request, card: Card) -> Plan:
    layout, family = request.layout, card.family
    if request.op == "quant_gmm":
        return _from_table("integer", INTEGER[family], request.rows // 8)
    if layout is None or request.op in ("embedding", "dequantize"):
        return Plan("elementwise")
    fmt, rows, experts = layout.format, request.rows, layout.experts
    # With this few rows, hardly two share an expert, so a sort would gain nothing.
    route = "dense" if experts is None else "ids" if rows <= max(8, experts // 2) else "counts"
    share = 1 if route == "ids" else rows // (experts or 1)
    if route == "counts" and rows == 4096:
        share = max(share, 64)  # the last size class has no upper end
    is_large = route == "dense" and rows > LAST_FUSED_ROWS[family]
    can_expand = is_large and rounds_safely(fmt, request.dtype)
    if request.op == "input_gradient":
        if can_expand:
            return Plan("dense")
        table = GRADIENT[family]
        if request.dtype == torch.float32 or not rounds_safely(fmt, request.dtype):
            table = GRADIENT["turing"]  # no matrix units either
        return replace(_from_table("gradient", table, share), route=route)
    if fmt.is_w8a8:
        return replace(_from_table("integer", INTEGER[family], share), route=route)
    if fmt.activations != "int8":
        if can_expand:
            return Plan("dense")
        if rows == 1 or route == "ids" or family == "turing":
            return _one_row(layout, "dense" if experts is None else "ids")
    plan = replace(_from_table("many_rows", MANY_ROWS[family], share), route=route)
    if request.dtype == torch.float32 or Code.of(layout).run < 64:
        plan = replace(plan, columns=128, stages=min(plan.stages, 2))
    return replace(plan, parts=parts_for(plan, layout, rows, card), held=HELD[family])


def _from_table(kernel: str, table: dict[int, tuple[int, int, int, int]], rows: int) -> Plan:
    tile = min((each for each in table if each >= rows), default=max(table))
    return Plan(kernel, tile, *table[tile])


def _one_row(layout: Layout, route: str) -> Plan:
    """Each thread takes one wide load from each of 8 rows. Long rows take several warps."""
    code = Code.of(layout)
    per_warp = 32 * 32 * code.alignment // code.low
    across = 4 if layout.columns >= 4 * per_warp else 2 if layout.columns >= 2 * per_warp else 1
    return Plan("one_row", 1, 8, across * per_warp, warps=across, route=route)


def parts_for(plan: Plan, layout: Layout, rows: int, card: Card) -> int:
    """Split K until there are four programs for each processor. From 2 to 64 rows, this does
    not depend on their number."""
    if plan.route != "dense" or rows > 64:
        return 1
    wanted = 4 * card.processors * plan.outputs // layout.rows
    return max(1, min(wanted, layout.columns // 512, MOST_PARTS))
