"""The stage of `method="calibrated"`: gather a block's statistics, then replace its weights."""

import contextlib

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from hf_quant_kernels.formats import PackedWeight

from .. import host
from ..host.heap import release_freed_memory
from ..methods import quantize_weight
from ..methods.calibrated import DEVICE_CHUNK, Calibrated, calibrate_weight
from ..nn.embedding import PackedEmbedding
from ..nn.sites import Site, install
from ..plan import Plan
from .batches import Batch
from .blocks import find_blocks, visit_blocks
from .float_block import FloatBlock, ReadMatrices, work_device
from .forward import model_inputs
from .notes import some, warn

# This holds the batches that wait between blocks, and the forward pass of one of them.
ACTIVATION_BYTES = 1 << 30


def calibrate_blocks(
    plan: Plan, wanted: set[str], batches: list[Batch], read: ReadMatrices
) -> set[str]:
    """Calibrate the `wanted` weights, and return the names of those that were replaced."""
    replaced: set[str] = set()
    unsolved: list[str] = []
    unimproved: list[str] = []

    def read_block(sites: list[Site]) -> FloatBlock:
        weights = {site.name: read(site).to(host.execution_device(site.module)) for site in sites}
        return FloatBlock(sites, weights, wanted)

    def finish_block(block: FloatBlock) -> None:
        for name in list(block.statistics):
            weight, failures, no_better = _solve(plan, block, name)
            install([plan.sites[name]], weight)
            replaced.add(name)
            experts = weight.layout.experts
            for names, kept in ((unsolved, failures), (unimproved, no_better)):
                if kept:
                    names.append(f"{name} ({len(kept)} of {experts} experts)" if experts else name)
            progress.update()
        release_freed_memory()

    inputs = [model_inputs(plan.model, batch) for batch in batches]
    with tqdm(total=len(wanted), desc="Calibrating", unit="weight") as progress:
        visit_blocks(plan.model, _run_as_floats(plan, wanted), inputs, read_block, finish_block)
    if missed := sorted(wanted - replaced):
        warn(f"the data did not reach {some(missed)}, which keep method='search'.")
    _warn_of_kept_weights(unsolved, unimproved)
    return replaced


def _warn_of_kept_weights(unsolved: list[str], unimproved: list[str]) -> None:
    causes = []
    if unsolved:
        causes.append(f"the inputs of {some(unsolved)} overflowed or could not be solved for")
    if unimproved:
        causes.append(f"calibration could not improve {some(unimproved)}")
    if causes:
        warn(f"{', and '.join(causes)}, so they keep method='search'.")


def workspace_bytes(plan: Plan, wanted: list[str]) -> tuple[int, int]:
    """The GPU memory for one float block and its statistics: with the solver, and with only the
    block's activations beside them. The slots must exist."""
    sites = [plan.sites[name] for name in wanted]
    if not sites:
        return 0, 0
    largest_block = max(
        sum(site.slot.float_nbytes + 4 * site.slot.layout.columns**2 for site in block)
        for block in find_blocks(plan.model, sites).values()
    )
    widest = max(site.slot.layout.columns for site in sites)
    solver = 8 * torch.float32.itemsize * (widest**2 + DEVICE_CHUNK)
    return largest_block + solver, largest_block + min(solver, ACTIVATION_BYTES)


def _run_as_floats(plan: Plan, wanted: set[str]) -> list[Site]:
    """The wanted weights, and the other packed ones whose errors would distort their inputs."""

    def is_plain_product(site: Site) -> bool:
        is_planned = site.name in plan.layouts and site.is_packed
        return is_planned and site.kind is not PackedEmbedding and len(plan.ties[site.name]) == 1

    return [site for name, site in plan.sites.items() if name in wanted or is_plain_product(site)]


def _solve(plan: Plan, block: FloatBlock, name: str) -> Calibrated:
    """Take a weight and its statistics out of the block. Solve on the CPU if the GPU is full."""
    weight, moments = block.weights.pop(name), block.statistics.pop(name).moments

    def solve(own: Tensor) -> Calibrated:
        return calibrate_weight(own, _searched(plan, name, own), plan.recipes[name], moments)

    with contextlib.suppress(torch.OutOfMemoryError):
        return solve(weight.to(work_device(plan.sites[name])))
    return solve(weight.cpu())


def _searched(plan: Plan, name: str, weight: Tensor) -> PackedWeight:
    """The search's result, which the model holds already unless it is offloaded or a stand-in."""
    site = plan.sites[name]
    draft = site.module.packed(site.attribute)
    if draft.layout == plan.layouts[name] and not draft.qweight.is_meta:
        return draft
    return quantize_weight(name, weight, plan.layouts[name], plan.recipes[name])
