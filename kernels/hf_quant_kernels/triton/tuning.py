"""Opt-in tuning: with HF_QUANT_TUNE=1, time plans near the table's and keep the fastest."""

import hashlib
import json
import math
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import triton
import triton.testing

from ..formats import PackedWeight
from ..implementation import Request
from ..samples import random_weight
from . import guard
from .code import rounds_safely
from .operations import build
from .tiles import MOST_PARTS, TilePlan, card_of, few_rows_plan, many_rows_plan, plan_for

TUNED_OPS = ("linear", "head", "experts")

_tuned: dict[Path, TilePlan] = {}


def best_plan(request: Request) -> TilePlan:
    plan = plan_for(request, card_of(request.device))
    if os.environ.get("HF_QUANT_TUNE") != "1" or request.op not in TUNED_OPS:
        return plan
    path, plans = _cache_file(request), candidates(request, plan)
    if path not in _tuned:
        best = _read(path, plans)
        if best is None:
            if guard.is_capturing(request.device):
                return plan
            best = _fastest(request, plans)
            _write(path, best)
        _tuned[path] = best
    return _tuned[path]


def candidates(request: Request, plan: TilePlan) -> list[TilePlan]:
    """The table's plan, those one change away from it, and other kernels that could run."""
    assert request.layout is not None
    card, fmt = card_of(request.device), request.layout.format
    if plan.kernel == "dense":
        return list(dict.fromkeys([plan, plan_for(replace(request, rows=128), card)]))
    plans = [plan, replace(plan, outputs=plan.outputs * 2)]
    if plan.kernel in ("one_row", "few_rows"):
        plans.append(replace(plan, outputs=plan.outputs // 2))
        if plan.warps > 1:
            plans.append(replace(plan, warps=plan.warps // 2, columns=plan.columns // 2))
        if plan.kernel == "few_rows":
            plans.append(replace(plan, warps=plan.warps * 2, columns=plan.columns * 2))
            plans.append(replace(plan, stages=plan.stages + 1))
        plans += [few_rows_plan(request, card) or plan, many_rows_plan(request, card)]
    else:
        plans.append(replace(plan, outputs=plan.outputs * 2, warps=8))
        plans.append(replace(plan, stages=plan.stages + 1))
        plans.append(replace(plan, columns=128 if plan.columns == 256 else 256))
    if plan.kernel == "many_rows" and plan.route == "dense":
        plans += [replace(plan, parts=each) for each in (1, min(2 * plan.parts, MOST_PARTS))]
        if request.rows >= 64 and fmt.activations != "int8" and rounds_safely(fmt, request.dtype):
            plans.append(TilePlan("dense"))
    return list(dict.fromkeys(plans))


def measure(call: Callable[[], object], device: torch.device) -> float:
    """Milliseconds on the GPU, with its cache emptied before each call."""
    with torch.cuda.device(device):
        return float(triton.testing.do_bench(call, warmup=5, rep=25, return_mode="median"))


def _fastest(request: Request, plans: list[TilePlan]) -> TilePlan:
    arguments = _full_arguments(request)

    def cost(plan: TilePlan) -> float:
        if guard.fault(request, plan, None):  # too large for the card, or wrong
            return math.inf
        kernel = build(request, plan)
        return measure(lambda: kernel(*arguments), request.device)

    return min(plans, key=cost)


def _full_arguments(request: Request) -> tuple[Any, ...]:
    """Arguments of the real size, made on the device from one random row."""
    layout, device = request.layout, request.device
    assert layout is not None
    generator = torch.Generator().manual_seed(0)
    row = random_weight(replace(layout, rows=1, experts=None), generator)
    parts: list[Any] = [
        None if part is None or shape is None else part.to(device).expand(shape).contiguous()
        for part, shape in zip(row.tensors, layout.shapes, strict=True)
    ]
    x = torch.ones(request.rows, layout.columns, dtype=request.dtype, device=device)
    if layout.experts is None:
        return x, PackedWeight(layout, *parts), None
    ids = torch.randint(layout.experts, (request.rows,), generator=generator, device="cpu")
    return x, PackedWeight(layout, *parts), ids.to(device), None


def _cache_file(request: Request) -> Path:
    """One file for each answer, so that processes that tune together lose none."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    layout = request.layout and request.layout.key
    key = (card_of(request.device), triton.__version__, request.dtype, request.rows, layout)
    return Path(home, "hf_quant", "tiles", hashlib.sha256(repr(key).encode()).hexdigest()[:32])


def _read(path: Path, plans: list[TilePlan]) -> TilePlan | None:
    """The stored plan, unless the file is damaged or the plan is no longer a candidate."""
    try:
        stored = json.loads(path.read_text())
    except (OSError, ValueError):
        return None
    return next((plan for plan in plans if asdict(plan) == stored), None)


def _write(path: Path, plan: TilePlan) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(asdict(plan), file)
        os.replace(file.name, path)
    except OSError as error:
        warnings.warn(f"hf_quant cannot save its tuning in {path.parent}: {error}", stacklevel=2)
