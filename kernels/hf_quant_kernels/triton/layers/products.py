"""Launches a fused layer's products. Matrices of one format that share an input share a launch."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...blocks import Projection
from ...formats import Layout, PackedWeight
from ...implementation import Request, require
from ..code import tile_for
from ..device import projections
from ..launch import Launcher, ceil_div, shared_launcher
from ..products import FewRows, OneRow, tile_launcher
from ..tiles import INTERPRETER, Card, TilePlan, plan_for

# A kernel without matrix units takes the rows of the input one at a time. With more rows than this,
# an unfused Linear should cost less, unless the weight is as small as a router's.
MOST_ROWS_IN_TURN = 8
SMALL_WEIGHTS = 1 << 21
GATE_BLOCK = 512
LARGEST_GATED_TILE = 16 * 32  # a program holds two such tiles of results, and more would spill


class _Epilogue(NamedTuple):
    gate: str = ""
    residual_scale: float = 1.0


def _kind(matrix: Projection) -> Hashable:
    """Equal for matrices that one compiled kernel can take."""
    weight, bias = matrix
    stored = weight.layout.format if isinstance(weight, PackedWeight) else weight.dtype
    return stored, None if bias is None else bias.dtype


class Products:
    """A layer's products, for inputs with the request's dtype and at most its rows."""

    def __init__(self, request: Request, card: Card) -> None:
        self._request, self._card = request, card

    def require_kernel(self, matrix: Projection) -> None:
        (outputs, columns), layout = matrix.shape, _layout(matrix)
        require(not (layout and layout.format.activations), "its activations are quantized")
        plan = _plan(self._request, self._card, layout, outputs, columns)
        require(
            plan.kernel == "few_rows"
            or self._request.rows <= MOST_ROWS_IN_TURN
            or outputs * columns <= SMALL_WEIGHTS,
            f"its products are faster alone for more than {MOST_ROWS_IN_TURN} tokens",
        )

    def joined(
        self,
        x: Tensor,
        matrices: Sequence[Projection],
        dtype: torch.dtype,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """The results of up to three matrices side by side, or `residual + scale *` those."""
        out = x.new_empty((len(x), sum(each.shape[0] for each in matrices)), dtype=dtype)
        first, epilogue = 0, _Epilogue(residual_scale=float(scale))
        for _, neighbours in itertools.groupby(matrices, _kind):
            alike = list(neighbours)
            outputs = [each.shape[0] for each in alike]
            self._launch(x, out, residual, alike, outputs, first, epilogue)
            first += sum(outputs)
        return out

    def gated(self, x: Tensor, matrices: Sequence[Projection], gate: str) -> Tensor:
        outputs = sum(each.shape[0] for each in matrices) // 2
        out = x.new_empty((len(x), outputs))
        if len({(_kind(each), each.shape) for each in matrices}) == 1:
            self._launch(x, out, None, matrices, [outputs], 0, _Epilogue(gate))
        else:
            halves = self.joined(x, matrices, torch.float32)
            launch = shared_launcher(
                projections.gate_halves, self._request.device, GATE=gate, BLOCK=GATE_BLOCK
            )
            launch((len(x), ceil_div(outputs, GATE_BLOCK)), halves, out, outputs)
        return out

    def _launch(
        self,
        x: Tensor,
        out: Tensor,
        residual: Tensor | None,
        matrices: Sequence[Projection],
        outputs: list[int],
        first: int,
        epilogue: _Epilogue,
    ) -> None:
        (rows, columns), layout = x.shape, _layout(matrices[0])
        plan = _plan(self._request, self._card, layout, sum(outputs), columns)
        if epilogue.gate and plan.rows * plan.outputs > LARGEST_GATED_TILE:
            plan = replace(plan, outputs=LARGEST_GATED_TILE // plan.rows)
        tensors: list[Tensor | None] = []
        # The first matrix fills the spare places, so that all counts share one compiled kernel.
        for weight, bias in (*matrices, matrices[0], matrices[0])[:3]:
            parts = weight.tensors if isinstance(weight, PackedWeight) else (weight, *[None] * 3)
            tensors += (*parts, bias)
        tiles = sum(ceil_div(each, plan.outputs) for each in outputs)
        _launcher(self._request, layout, plan, epilogue)(
            (tiles * ceil_div(rows, plan.rows), 1),
            *(x, out, residual, *tensors, *(*outputs, 0, 0)[:3], int(len(matrices) == 1)),
            *(first, out.shape[1], rows, columns),
            *((layout.words, layout.groups) if layout else (0, 0)),
            ceil_div(columns, plan.columns),
        )


def _layout(matrix: Projection) -> Layout | None:
    return matrix.weight.layout if isinstance(matrix.weight, PackedWeight) else None


@functools.cache
def _plan(
    request: Request, card: Card, layout: Layout | None, outputs: int, columns: int
) -> TilePlan:
    """The plan that one Linear with so many outputs would get, if it takes a single launch."""
    if layout is None:
        # Low tiles spread a router over many processors. The interpreter's time goes by programs.
        return TilePlan("float", 1, 64 if card is INTERPRETER else 2, min(tile_for(columns), 2048))
    linear = replace(request, op="linear", layout=replace(layout, rows=outputs))
    plan = plan_for(linear, card)
    if plan.kernel != "few_rows":
        return plan_for(replace(linear, rows=1), card)
    # Without a limit, ptxas spills for an MX format so as to fit one more program.
    return replace(plan, registers=255) if layout.format.is_mx else plan


@functools.cache
def _launcher(
    request: Request, layout: Layout | None, plan: TilePlan, epilogue: _Epilogue
) -> Launcher:
    device = request.device
    constants = dict.fromkeys(filter(str.isupper, projections.project.arg_names))
    if layout is not None and plan.kernel == "few_rows":
        constants |= FewRows(device, layout, plan, request.dtype).launch.constants
    elif layout is not None:
        constants |= OneRow(device, layout, plan, "", request.dtype).launch.constants
    constants |= {
        "KERNEL": plan.kernel,
        "GATE": epilogue.gate,
        "RESIDUAL_SCALE": epilogue.residual_scale,
    }
    return tile_launcher(projections.project, device, plan, **constants)
