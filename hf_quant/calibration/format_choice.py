"""The stage of `target_bits`: measure each layer's sensitivity, then divide the bytes."""

import math
from typing import Any

from transformers.utils.logging import tqdm

from .. import host
from ..plan import Plan
from ..plan.budget import TOLERANCE, Budget, Option
from . import sensitivity
from .batches import Batch
from .float_block import ReadMatrices
from .forward import model_inputs
from .notes import some, warn


def choose_formats(
    plan: Plan, budget: Budget, batches: list[Batch], read: ReadMatrices, device_map: Any
) -> Plan:
    """Return `plan` with the formats that spend the budget best. The model does not change."""
    sites = [plan.sites[name] for name in budget.options if plan.sites[name].is_packed]
    examples = tqdm(sensitivity.few_examples(batches), desc="Measuring sensitivity")
    inputs = (model_inputs(plan.model, each, all_logits=True) for each in examples)
    measured = sensitivity.measure(plan.model, sites, inputs)

    # The layers of each device divide only the bytes that the device map left for them.
    losses_by_device: dict[str, dict[str, dict[Option, float]]] = {}
    for site in tqdm(sites, desc="Choosing formats"):
        name = site.name
        if measured[name].is_known:
            losses = measured[name].losses(read(site), budget.worth_measuring(name))
        else:
            losses = {budget.even_share(name): 0.0}
        first = plan.sites[budget.units[name][0]]  # A unit's layers are kept together.
        device = host.placement(device_map, first.name) or str(host.execution_device(first.module))
        losses_by_device.setdefault(device, {})[name] = losses
    for layers in losses_by_device.values():
        plan = plan.with_options(budget.allocate(layers))

    if unknown := [site.name for site in sites if not measured[site.name].is_known]:
        warn(f"the data did not reach {some(unknown)}, which get an even share of the bits.")
    # Equal tuples become one object, which keeps the model's pickle small.
    shared = {each: each for each in budget.alternatives.values()}
    for site in sites:
        site.slot.alternatives = shared[budget.alternatives[site.name]]
    return plan


def warn_of_a_missed_target(plan: Plan, budget: Budget) -> None:
    """Check the finished model, in which a weight may have wider scales than were planned."""
    sites = (plan.sites[name] for name in plan.distinct_layouts)
    layouts = {site.name: site.slot.layout for site in sites if site.is_packed}
    weights = sum(math.prod(each.shape) for each in layouts.values())
    bits = 8 * sum(each.nbytes for each in layouts.values()) / weights
    if abs(bits - budget.target_bits) <= TOLERANCE:
        return
    wider = [name for name, each in layouts.items() if each.nbytes > plan.layouts[name].nbytes]
    cause = f" The values of {some(wider)} need wider scales than were planned." if wider else ""
    warn(f"the closest to target_bits={budget.target_bits:g} that fits is {bits:.2f} bits.{cause}")
