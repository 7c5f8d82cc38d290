"""Calibrating one block's weights, by running it again for each stage of them."""

import contextlib
import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import Cache

from .. import host
from ..nn.convert import Site
from .data import Batch
from .probes import float_product, probing, routing_weights, token_weights
from .statistics import ExpertStatistics, LinearStatistics, Seen

MOST_STAGES = 8

Statistics = LinearStatistics | ExpertStatistics
Stage = list[list[Site]]  # the sites in each list read the same input


class Example(NamedTuple):
    """A block's arguments for one batch, in the float model and in the quantized one."""

    original: Batch
    quantized: Batch
    mask: Tensor | None


class _Enough(BaseException):
    """Ends a replay that has shown all that was wanted of it."""


class Block:
    """Weights are calibrated in the order that they run, so that each sees the errors of those
    before it, and can make up for them."""

    def __init__(
        self,
        sites: list[Site],
        weights: dict[str, Tensor],
        wanted: set[str],
        solve: Callable[[Site, Tensor, Statistics], None],
    ) -> None:
        """`weights` holds the float matrices of all `sites`. Those in `wanted` go to `solve`."""
        self._sites, self._weights, self._wanted, self._solve = sites, weights, wanted, solve

    def calibrate(
        self, module: nn.Module, examples: list[Example], keep_outputs: bool = True
    ) -> list[Any]:
        """Returns the float block's output for each example, if asked to."""
        stages = self._stages(module, examples[0]) or [[]]
        outputs = []
        for stage in stages:
            is_last = keep_outputs and stage is stages[-1]
            names = {group[0].name for group in stage}
            statistics: dict[str, Statistics] = {}
            for example in examples:
                # A block may change its arguments, so only its last run gets the real ones.
                call = example.original if is_last else _copied(example.original)
                originals, output = self._run(module, call, names, example.mask, True, is_last)
                if is_last:
                    outputs.append(output)
                inputs, _ = self._run(module, _copied(example.quantized), names, example.mask)
                for site, *_ in stage:
                    for index, seen in enumerate(inputs[site.name]):
                        if site.name not in statistics:
                            statistics[site.name] = _statistics_for(site)
                        paired = _paired(seen, originals[site.name][index : index + 1])
                        statistics[site.name].add(seen, paired)
            for group in stage:
                found = statistics.pop(group[0].name, None)
                for site in group if found else ():
                    assert found is not None
                    self._solve(site, self._weights[site.name], found)
        return outputs

    def _stages(self, module: nn.Module, example: Example) -> list[Stage]:
        calls: list[tuple[str, Tensor]] = []

        def note(name: str, x: Tensor, _: Any, __: Any, product: Callable[[], Tensor]) -> Tensor:
            calls.append((name, x))
            return product()

        call = _copied(example.quantized)
        with probing(self._sites, note):
            module.forward(*call.args, **call.kwargs)
        names = [name for name, _ in calls]
        self._call_counts = {name: names.count(name) for name in names}
        sites = {site.name: site for site in self._sites if site.name in self._wanted}
        groups: dict[Any, list[Site]] = {}
        for name, x in calls:
            if site := sites.pop(name, None):
                can_share = self._call_counts[name] == 1 and site.slot.layout.experts is None
                groups.setdefault(id(x) if can_share else name, []).append(site)
        # Experts that are modules of their own differ only in a number, and run side by side.
        stages: dict[str, Stage] = {}
        for group in (*groups.values(), *([site] for site in sites.values())):
            stages.setdefault(re.sub(r"(?<=[._])\d+(?=\.)", "", group[0].name), []).append(group)
        merged: dict[int, Stage] = {}
        for index, stage in enumerate(stages.values()):
            merged.setdefault(index * MOST_STAGES // len(stages), []).extend(stage)
        return list(merged.values())

    def _run(
        self,
        module: nn.Module,
        call: Batch,
        names: set[str],
        mask: Tensor | None,
        as_float: bool = False,
        to_the_end: bool = False,
    ) -> tuple[dict[str, list[Seen]], Any]:
        """The inputs of the weights `names`, and the output if the run got that far."""
        inputs: dict[str, list[Seen]] = {name: [] for name in names}
        modules = {site.name: site.module for site in self._sites}

        def watch(
            name: str, x: Tensor, ids: Tensor | None, bias: Tensor | None, product: Any
        ) -> Tensor:
            if name in names:
                inputs[name].append(_seen(x, ids, mask, routings.get(modules[name])))
                counts = ((len(inputs[each]), self._call_counts.get(each)) for each in names)
                if not to_the_end and all(have == expected for have, expected in counts):
                    raise _Enough
            return float_product(x, self._weights[name], ids, bias) if as_float else product()

        with (
            contextlib.suppress(_Enough),
            probing(self._sites, watch),
            routing_weights(self._sites) as routings,
        ):
            if names or to_the_end:
                return inputs, module.forward(*call.args, **call.kwargs)
        return inputs, None


def _copied(call: Batch) -> Batch:
    def duplicate(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone()
        return copy.deepcopy(value) if isinstance(value, Cache) else value

    return Batch(*tree_map(duplicate, tuple(call)))


def work_device(site: Site) -> torch.device:
    """Where a weight is solved: on a GPU, if there is one, wherever the model runs."""
    device = host.execution_device(site.module)
    if device.type == "cuda":
        return device
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _statistics_for(site: Site) -> Statistics:
    layout, device = site.slot.layout, work_device(site)
    if layout.experts is None:
        return LinearStatistics(layout.columns, device)
    return ExpertStatistics(layout.shape, device)


def _seen(x: Tensor, ids: Tensor | None, mask: Tensor | None, routing: Tensor | None) -> Seen:
    weights = token_weights(x, ids, mask)
    rows = x.reshape(-1, x.shape[-1])
    if ids is None:
        return Seen(rows, None, weights)
    top_k = 1
    if routing is not None and routing.numel() == ids.numel():
        weights, top_k = weights * routing.flatten().float().square(), routing.shape[-1]
    ids = ids.reshape(len(rows), ids.shape[1:].numel())
    return Seen(rows, ids, weights.view(ids.shape), top_k)


def _paired(seen: Seen, originals: list[Seen]) -> Tensor | None:
    """The float model's row for each of `seen`'s, or zeros where it has none."""
    if not originals or originals[0].x.shape != seen.x.shape:
        return None
    original = originals[0]
    if seen.ids is None or original.ids is None or seen.ids.shape[1] > 1:
        return original.x
    # A row for each of a token's experts, which the two models may rank, or choose, differently.
    ours, theirs = seen.ids.view(-1, seen.top_k), original.ids.view(-1, seen.top_k)
    found, slots = (ours.unsqueeze(2) == theirs.unsqueeze(1)).max(2)
    rows = slots + torch.arange(len(slots), device=slots.device).unsqueeze(1) * seen.top_k
    return original.x[rows.flatten()].mul_(found.view(-1, 1))
