"""Which kernel runs, and with which tile: a small table by architecture and number of rows.

The entries follow from register, shared memory and instruction counts. None has been timed.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..formats import Layout
from ..formats.activations import LONGEST_INT32_SUM
from ..implementation import Request
from .code import Code, can_scale_first, rounds_safely


class Card(NamedTuple):
    """What the choice needs to know of a GPU."""

    architecture: str  # "sm_90", "gfx942"
    processors: int

    @property
    def family(self) -> str:
        if self.architecture.startswith("gfx"):
            return "amd"
        major = int(self.architecture[3:]) // 10
        return "turing" if major < 8 else {9: "hopper", 10: "blackwell"}.get(major, "ampere")


# The card whose plans Triton's interpreter runs.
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
class TilePlan:
    """One way to run a request. Requests with equal plans and formats share compiled code."""

    # "one_row", "few_rows", "many_rows", "integer", "gradient", "dense", "elementwise" or, for a
    # fused layer's weight that is not packed, "float"
    kernel: str
    rows: int = 1  # the tile: rows of input, by rows of the weight, by its columns
    outputs: int = 0
    columns: int = 0
    warps: int = 4
    stages: int = 1
    parts: int = 1  # K is split into this many parts, which a later launch adds in order
    route: str = "dense"  # or "ids", or "counts" after a sort; see `routing.find_rows`
    held: int = 1  # see `Feed`
    prepare_columns: int = 0  # how much of a row the pass over the activations takes at once
    registers: int | None = None  # a limit; without one, ptxas may spill to fit more warps
    in_float32: bool = False  # multiply in float32, where the operands' own type will not do


# For each number of input rows in a tile: (outputs, columns, warps, stages).
MANY_ROWS = {
    "hopper": {16: (64, 256, 4, 3), 32: (64, 128, 4, 4), 64: (64, 128, 4, 3)},
    "ampere": {16: (64, 256, 4, 3), 32: (64, 128, 4, 3)},  # 64 rows would spill
    # With two warps Triton uses the older matrix instructions, which leave results in registers.
    "blackwell": {16: (32, 256, 2, 3), 32: (32, 128, 2, 3)},
    "turing": {16: (32, 128, 8, 1)},
    "amd": {16: (64, 128, 4, 2), 32: (64, 128, 4, 2), 64: (64, 128, 4, 2)},
}
INTEGER = {
    "hopper": {16: (32, 256, 4, 4), 64: (64, 128, 4, 4), 128: (128, 128, 8, 3)},
    "ampere": {16: (32, 256, 4, 4), 64: (64, 128, 4, 3), 128: (128, 64, 8, 4)},
    "blackwell": {16: (32, 256, 4, 4), 64: (64, 128, 4, 4), 128: (128, 128, 8, 3)},
    "turing": {16: (64, 32, 4, 1), 64: (64, 32, 8, 1)},
    "amd": {16: (64, 128, 4, 2), 64: (64, 128, 4, 2), 128: (128, 128, 8, 2)},
}
GRADIENT = {16: (32, 128, 4, 2), 64: (32, 128, 8, 2)}
PLAIN_GRADIENT = {16: (16, 64, 4, 1)}  # without matrix units
LAST_FUSED_ROWS = 256  # with more rows, decoding once for a dense product should cost less
LAST_TURING_ROWS = 4
LAST_FEW_ROWS = 16
MOST_PARTS = 8


def plan_for(request: Request, card: Card) -> TilePlan:
    return _complete(_choose(request, card), request, card)


def _complete(plan: TilePlan, request: Request, card: Card) -> TilePlan:
    """Add the register limit, and the tile of the pass over the activations."""
    # On Hopper the kernels for matrix units do not spill without the limit, and then use few
    # enough registers for one more program to fit on each processor.
    products = ("one_row", "few_rows", "many_rows")
    limited = {"amd": (), "hopper": ("one_row",)}.get(card.family, products)
    if plan.kernel in limited:
        plan = replace(plan, registers=255)
    if plan.kernel in ("many_rows", "integer") and request.layout is not None:
        # With few rows, each step of that pass costs a memory latency, so long rows take few steps.
        columns = request.layout.columns
        plan = replace(
            plan, prepare_columns=256 if columns <= 512 else 2048 if columns <= 4096 else 8192
        )
    return plan


def _choose(request: Request, card: Card) -> TilePlan:
    layout, family = request.layout, card.family
    is_turing = family == "turing"
    if request.op == "quant_gmm":
        plan = _from_table("integer", INTEGER[family], request.rows // 8)
        return replace(plan, in_float32=is_turing)
    if layout is None or request.op in ("embedding", "dequantize"):
        return TilePlan("elementwise")
    fmt, rows = layout.format, request.rows
    route, share = _routing(rows, layout.experts)
    is_safe = rounds_safely(fmt, request.dtype)
    is_integer = fmt.activations == "int8" and request.op != "input_gradient"
    is_large = route == "dense" and rows > (LAST_TURING_ROWS if is_turing else LAST_FUSED_ROWS)
    if is_large and not is_integer and (is_safe or is_turing or request.op == "input_gradient"):
        return TilePlan("dense", in_float32=not is_safe)
    if request.op == "input_gradient":
        is_wide = request.dtype == torch.float32 or not is_safe or is_turing
        plan = _from_table("gradient", PLAIN_GRADIENT if is_wide else GRADIENT, share)
        return replace(plan, route=route, in_float32=is_wide)
    # The integer kernel sums a whole row in int32. Longer rows take `many_rows`, which does not.
    if fmt.is_w8a8 and layout.columns <= LONGEST_INT32_SUM:
        plan = _from_table("integer", INTEGER[family], share)
        return replace(plan, route=route, in_float32=is_turing)
    if rows > 1 and (plan_of_one_launch := few_rows_plan(request, card)):
        return plan_of_one_launch
    if not is_integer and (rows == 1 or route == "ids" or is_turing):
        return _one_row(layout, "dense" if route == "dense" else "ids", card)
    return _many_rows(request, layout, card)


def few_rows_plan(request: Request, card: Card) -> TilePlan | None:
    """The plan of the one-launch kernel, if it can run this product.

    Only the tile's rows depend on the number of rows, so the order of each sum does not, and a
    row's result does not depend on its neighbours.
    """
    layout = request.layout
    assert layout is not None
    if layout.experts or layout.format.activations == "int8" or request.rows > LAST_FEW_ROWS:
        return None
    if card.family in ("turing", "amd") or request.dtype == torch.float32:
        return None  # it multiplies in bfloat16, and decodes with NVIDIA's own instructions
    code, scales_first = Code.of(layout), can_scale_first(layout.format, request.dtype)
    shortest_run = 64 if code.is_compact and code.low == 2 else 32
    if (code.run < shortest_run and not scales_first) or layout.columns % 16:
        return None  # every program would repeat masked products or narrow loads of the input
    is_large_card = card.family in ("hopper", "blackwell")  # these have twice the shared memory
    # Every program prepares the whole input, so taller tiles waste less, but leave fewer programs.
    # Short groups, 3 or 5 bits, or float16's two planes would make the tallest tile spill.
    has_long_runs = code.run >= (32 if scales_first else 64)
    has_registers = has_long_runs and code.high != 1 and request.dtype == torch.bfloat16
    if is_large_card and has_registers and layout.rows >= 48 * card.processors:
        outputs, warps = 64, 4
    else:
        outputs = 32 if layout.rows >= 16 * card.processors else 16
        warps = 8 if is_large_card and layout.columns >= 2048 else 4
    held = _held(card.family, code.high > 0, uses_wgmma=False)
    return TilePlan("few_rows", max(request.rows, 8), outputs, 128 * warps, warps, 3, held=held)


def many_rows_plan(request: Request, card: Card) -> TilePlan:
    """The plan of the general kernel, which the tuner also tries for few rows."""
    assert request.layout is not None
    return _complete(_many_rows(request, request.layout, card), request, card)


def _many_rows(request: Request, layout: Layout, card: Card) -> TilePlan:
    family, rows, is_integer = card.family, request.rows, layout.format.activations == "int8"
    route, share = _routing(rows, layout.experts)
    code, is_float32 = Code.of(layout), request.dtype == torch.float32
    # The tile of 64 rows would spill with float32's two planes of activations, and with compact
    # scales beside int8 activations. NVFP4 in float32 would spill with 32 rows too.
    if is_float32 or (is_integer and code.is_compact):
        share = min(share, 16 if is_float32 and layout.format.is_nvfp4 else 32)
    plan = _from_table("many_rows", MANY_ROWS[family], share)
    if code.low == 2 and plan.rows == 16:
        plan = replace(plan, columns=256)  # fewer would not fill a wide load for each thread
    # Steps are short for float32, and for groups of 16, each of which needs a product of its own.
    plan = replace(plan, route=route, columns=128 if is_float32 or code.run < 32 else plan.columns)
    parts = _parts(plan, layout, rows, card)
    return replace(
        plan,
        parts=parts,
        held=_held(family, code.high > 0 and not is_integer, uses_wgmma=family == "hopper"),
        in_float32=family == "turing",
    )


def _routing(rows: int, experts: int | None) -> tuple[str, int]:
    """How rows find their expert, and about how many share one."""
    if experts is None:
        return "dense", rows
    if rows <= max(8, experts // 2):  # hardly two share an expert, so a sort would gain nothing
        return "ids", 1
    # A request for 4096 rows stands for any larger number too, so it gets a large tile.
    return "counts", max(rows // experts, 64 if rows >= 4096 else 1)


def _held(family: str, merges_planes: bool, uses_wgmma: bool) -> int:
    """A guess at the operand layout that Triton's compiler will pick; see `Feed.held`. A wrong
    guess costs shuffles, and never changes the result."""
    import triton

    is_old = tuple(map(int, triton.__version__.split(".")[:2])) <= (3, 7)
    return 2 if family == "amd" or (not uses_wgmma and (is_old or merges_planes)) else 1


def _from_table(kernel: str, table: dict[int, tuple[int, int, int, int]], rows: int) -> TilePlan:
    tile = min((each for each in table if each >= rows), default=max(table))
    return TilePlan(kernel, tile, *table[tile])


def _one_row(layout: Layout, route: str, card: Card) -> TilePlan:
    """Each thread takes one wide load from each row. Long rows take several warps."""
    code = Code.of(layout)
    per_warp = (64 if card.family == "amd" else 32) * 32 * code.alignment // code.low
    across = 4 if layout.columns >= 4 * per_warp else 2 if layout.columns >= 2 * per_warp else 1
    # One load of 2-bit codes spans several compact groups, whose addresses would spill for 8 rows.
    outputs = 4 if code.is_compact and layout.format.element.bits == 2 else 8
    if card is INTERPRETER:
        outputs = 64  # the interpreter's time goes by the number of programs, whatever their size
    return TilePlan("one_row", 1, outputs, across * per_warp, warps=across, route=route)


def _parts(plan: TilePlan, layout: Layout, rows: int, card: Card) -> int:
    """The number of parts of K that fills every processor. It is the same from 2 to 16 rows, so
    that a row's result does not depend on how many others there are."""
    if plan.route != "dense" or rows > 64:
        return 1
    warps = card.processors * (16 if card.family == "hopper" else 12)
    wanted = warps * plan.outputs // (layout.rows * plan.warps)
    return max(1, min(wanted, layout.columns // 512, MOST_PARTS))
