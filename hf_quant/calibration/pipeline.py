"""The stages that lead from the draft to the finished model, in their order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..config import HfQuantConfig
from ..methods import quantize_weight
from ..nn.sites import Site, install
from ..plan import Plan
from ..plan.budget import Budget
from ..plan.roles import Role
from . import block_calibration, sampled_text, sensitivity
from .batches import Batch, batch_sequences
from .dataset import read_dataset
from .draft import calibrated_weights, draft_plan
from .float_block import ReadMatrices, work_device
from .format_choice import choose_formats, warn_of_a_missed_target
from .model_state import evaluating, quick_head
from .notes import some, warn

WRITTEN_TOKENS = 12_288
WRITTEN_TOKENS_TO_CHOOSE = sensitivity.TOKENS * 3 // 4  # the random ones make up the rest


@dataclass(frozen=True)
class Refinement:
    """The caller quantizes the model as `draft` says, and then calls `run`."""

    draft: Plan
    target: Plan  # with a budget, each layer's even share stands in for the format to be chosen
    budget: Budget | None
    batches: list[Batch]  # empty if the model is to write its own text
    extra_bytes: dict[str, float]  # by how much a weight may outgrow its draft

    def workspace_bytes(self) -> tuple[int, int]:
        """The memory to leave free on each GPU: to solve there too, and to solve on the CPU."""
        return block_calibration.workspace_bytes(self.target, calibrated_weights(self.target))

    def run(self, read: Callable[[str], Tensor], device_map: Any = None) -> None:
        """Replace the draft's weights by the final ones. `read(name)` gives a float weight."""

        def read_matrices(site: Site) -> Tensor:
            return site.orientation.to_matrices(read(site.name).detach())

        plan, model = self.target, self.target.model
        # A layer that the checkpoint lacks has stayed float.
        wanted = {name for name in calibrated_weights(plan) if plan.sites[name].is_packed}
        with evaluating(model), quick_head(model):
            batches = self.batches
            if not batches and (wanted or self.budget):
                batches = _write_text(model, WRITTEN_TOKENS if wanted else WRITTEN_TOKENS_TO_CHOOSE)
            if self.budget:
                plan = choose_formats(plan, self.budget, batches, read_matrices, device_map)
            done: set[str] = set()
            if wanted:
                done = block_calibration.calibrate_blocks(plan, wanted, batches, read_matrices)
            _replace_other_drafts(plan, self.draft, done, read_matrices)
        if self.budget:
            warn_of_a_missed_target(plan, self.budget)
        _warn_of_tied_layers(plan, wanted)


def plan_refinement(plan: Plan, config: HfQuantConfig) -> Refinement | None:
    """Return None if the plan needs no data. This reads no weight, and changes no argument."""
    if not plan.needs_data(config):
        return None
    batches = _given_batches(plan.model, config)
    budget = None
    if config.target_bits is not None:
        _require_gradients(plan.model)
        budget = Budget(plan, config)
        plan = plan.with_options({name: budget.even_share(name) for name in budget.options})
    allowances = budget.allowances if budget else {}
    draft = draft_plan(plan, [*calibrated_weights(plan), *allowances])
    extra = {name: max(0, size - draft.layouts[name].nbytes) for name, size in allowances.items()}
    return Refinement(draft, plan, budget, batches, extra)


def _given_batches(model: nn.Module, config: HfQuantConfig) -> list[Batch]:
    if config.dataset is not None:
        return read_dataset(model, config.dataset, config.tokenizer)
    if not sampled_text.can_write(model):
        raise ValueError(
            f"{type(model).__name__} cannot write its own calibration text. Pass dataset= with "
            "some texts, or batches of its inputs."
        )
    return []


def _require_gradients(model: nn.Module) -> None:
    if torch.is_inference_mode_enabled() or any(each.is_inference() for each in model.parameters()):
        raise ValueError("target_bits needs gradients, so load outside torch.inference_mode().")


def _write_text(model: nn.Module, tokens: int) -> list[Batch]:
    """Batches of the model's own text, followed by batches of random tokens."""
    with tqdm(total=tokens, desc="Writing calibration text", unit="token") as progress:
        texts = sampled_text.write(model, tokens, progress)
    return batch_sequences(texts) + batch_sequences(sampled_text.noise(model, texts))


def _replace_other_drafts(plan: Plan, draft: Plan, done: set[str], read: ReadMatrices) -> None:
    """Quantize without data each weight that still has another format than its final one."""
    for name, layout in plan.layouts.items():
        site = plan.sites[name]
        if site.is_packed and name not in done and layout != draft.layouts[name]:
            weight = read(site).to(work_device(site))
            install([site], quantize_weight(name, weight, layout, plan.recipes[name]))


def _warn_of_tied_layers(plan: Plan, calibrated: set[str]) -> None:
    tied = [
        name
        for name, recipe in plan.recipes.items()
        if recipe.method == "calibrated"
        and plan.roles[name] is Role.LAYER
        and plan.sites[name].is_packed
        and calibrated.isdisjoint(plan.ties[name])
    ]
    if tied:
        warn(f"{some(tied)} are tied or only looked up, so they keep method='search'.")
