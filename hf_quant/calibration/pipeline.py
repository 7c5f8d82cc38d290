"""From the draft to the finished model."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from hf_quant_kernels.formats import PackedWeight

from .. import host
from ..config import HfQuantConfig
from ..host.heap import release_freed_memory
from ..methods import quantize_weight
from ..methods.calibrated import DEVICE_CHUNK, calibrate_weight
from ..nn.embedding import PackedEmbedding
from ..nn.sites import Site
from ..plan import Plan, layout_for
from ..plan.budget import TOLERANCE, Budget, Option
from ..plan.roles import Role
from . import sampled_text, sensitivity
from .blocks import find_blocks, visit_blocks
from .data import Batch, batch_sequences, read_dataset, ready
from .float_block import FloatBlock, work_device
from .model_state import quick_head, undisturbed

WRITTEN_TOKENS = 24_576


class Refinement:
    @classmethod
    def of(cls, plan: Plan, config: HfQuantConfig) -> "Refinement | None":
        """None if the settings need no data. Otherwise `plan` is changed to that of the draft."""
        methods = {recipe.method for recipe in plan.recipes.values()}
        is_needed = "calibrated" in methods or (methods and config.target_bits is not None)
        return cls(plan, config) if is_needed else None

    def __init__(self, plan: Plan, config: HfQuantConfig) -> None:
        self._plan, self._model, self._target_bits = plan, plan.model, config.target_bits
        self._batches: list[Batch] = []
        if config.dataset is not None:
            self._batches = read_dataset(plan.model, config.dataset, config.tokenizer)
        elif not sampled_text.can_write(plan.model):
            raise ValueError(
                f"{type(plan.model).__name__} cannot write its own calibration text. Pass "
                "dataset= with some texts, or batches of its inputs."
            )
        is_frozen = any(each.is_inference() for each in plan.model.parameters())
        if config.target_bits is not None and (is_frozen or torch.is_inference_mode_enabled()):
            raise ValueError("target_bits needs gradients, so load outside torch.inference_mode().")
        self._budget = None if config.target_bits is None else Budget(plan, config)
        self._final = {
            name: Option(plan.recipes[name], plan.layouts[name]) for name in plan.layouts
        }
        self.extra_bytes: dict[str, float] = {}  # that a device map must leave, past the draft's
        for name in self._budget.options if self._budget else ():
            assert self._budget is not None
            self._final[name] = self._budget.even_share(name)
        for name, final in self._final.items():
            draft = self._draft(name, final)
            plan.recipes[name], plan.layouts[name] = draft
            if self._budget and name in self._budget.allowances:
                self.extra_bytes[name] = max(0, self._budget.allowances[name] - draft.layout.nbytes)

    def workspace_bytes(self) -> int:
        """What a GPU needs beside the model: a float block, its statistics, and the solver's."""
        sites = [self._plan.sites[name] for name in self._final if self._is_calibrated(name)]
        if not sites:
            return 0
        blocks = find_blocks(self._model, sites).values()
        held = (sum(s.slot.float_nbytes + 4 * s.slot.layout.columns**2 for s in b) for b in blocks)
        widest = max(site.slot.layout.columns for site in sites)
        return max(held) + 4 * 8 * (widest**2 + DEVICE_CHUNK)

    def _draft(self, name: str, final: Option) -> Option:
        """A 2-bit model without calibration writes nonsense, and has no sensible gradients."""
        site, fmt = self._plan.sites[name], final.recipe.format
        is_free = self._budget is not None and name in self._budget.options
        if fmt.weights != "int2" or not (is_free or self._is_calibrated(name)):
            return final
        recipe = final.recipe._replace(format=replace(fmt, weights="int3"))
        return Option(recipe, layout_for(site, recipe))

    def _is_calibrated(self, name: str) -> bool:
        """A lookup has no inputs to learn from, and a tied weight must suit all its users."""
        sites = [self._plan.sites[each] for each in self._plan.ties[name]]
        is_alone = len({site.module for site in sites}) == 1 and sites[0].name == name
        is_lookup = sites[0].kind is PackedEmbedding
        return self._final[name].recipe.method == "calibrated" and is_alone and not is_lookup

    def run(self, read: Callable[[str], Tensor], device_map: Any = None) -> None:
        """`read(name)` gives a float weight."""
        self._read = read
        names = [name for name in self._final if self._plan.sites[name].is_packed]
        wanted = {name for name in names if self._is_calibrated(name)}
        self._unsettled = {n for n in names if self._plan.layouts[n] != self._final[n].layout}
        with undisturbed(self._model), quick_head(self._model):
            batches, more = self._batches, []
            if not batches and (wanted or self._budget):
                tokens = WRITTEN_TOKENS if wanted else sensitivity.TOKENS
                with tqdm(total=tokens, desc="Writing calibration text", unit="token") as progress:
                    texts = sampled_text.write(self._model, tokens, progress)
                batches, more = map(
                    batch_sequences, (texts, sampled_text.noise(self._model, texts))
                )
            if self._budget:
                self._choose_formats(self._budget, batches, device_map)
            missed = self._calibrate(wanted, batches + more) if wanted else []
            for name in sorted(self._unsettled):
                site, (recipe, layout) = self._plan.sites[name], self._final[name]
                weight = self._matrices(site).to(work_device(site))
                self._install(site, quantize_weight(name, weight, layout, recipe))
        tied = [
            name
            for name in names
            if self._final[name].recipe.method == "calibrated"
            and self._plan.roles[name] is Role.LAYER
            and not wanted.intersection(self._plan.ties[name])
        ]
        if tied:
            _warn(f"{_some(tied)} are tied or only looked up, so they keep method='search'.")
        if missed:
            _warn(f"the data did not reach {_some(missed)}, which keep method='search'.")

    def _choose_formats(self, budget: Budget, batches: list[Batch], device_map: Any) -> None:
        sites = [self._plan.sites[name] for name in budget.options]
        sites = [site for site in sites if site.is_packed]
        examples = tqdm(sensitivity.few_examples(batches), desc="Measuring sensitivity")
        found = sensitivity.measure(
            self._model, sites, (ready(self._model, each, all_logits=True) for each in examples)
        )
        by_device: dict[str, dict[str, dict[Option, float]]] = {}
        for site in tqdm(sites, desc="Choosing formats"):
            name, losses = site.name, {self._final[site.name]: 0.0}
            if found[name].is_known:
                options = budget.worth_measuring(name)
                losses = found[name].losses(self._matrices(site), options)
            device = host.placement(device_map, name) or str(host.execution_device(site.module))
            by_device.setdefault(device, {})[name] = losses
        for layers in by_device.values():
            self._final |= budget.allocate(layers)
        self._unsettled |= {
            site.name for site in sites if self._final[site.name].layout != site.slot.layout
        }
        if unknown := [site.name for site in sites if not found[site.name].is_known]:
            _warn(f"the data did not reach {_some(unknown)}, which get an even share of the bits.")
        layouts = [
            option.layout
            for name, option in self._final.items()
            if self._plan.ties[name][0] == name and self._plan.sites[name].is_packed
        ]
        bits = 8 * sum(each.nbytes for each in layouts) / sum(math.prod(e.shape) for e in layouts)
        if self._target_bits and abs(bits - self._target_bits) > TOLERANCE:
            _warn(f"the closest to target_bits={self._target_bits:g} that fits is {bits:.2f} bits.")

    def _calibrate(self, wanted: set[str], batches: list[Batch]) -> list[str]:
        """Returns the weights that no input reached."""
        # With those that are not to be calibrated, as the float model needs their weights too.
        sites = [
            site
            for name, site in self._plan.sites.items()
            if name in wanted
            or (
                (name in self._final and site.is_packed and site.kind is not PackedEmbedding)
                and len(self._plan.ties[name]) == 1
            )
        ]
        missed = set(wanted)

        def read(own: list[Site]) -> FloatBlock:
            weights = {
                site.name: self._matrices(site).to(host.execution_device(site.module))
                for site in own
            }
            return FloatBlock(own, weights, wanted)

        def finish(block: FloatBlock) -> None:
            for name in list(block.statistics):
                site, (recipe, layout) = block.sites[name], self._final[name]
                weight, moments = block.weights.pop(name), block.statistics.pop(name).moments
                try:
                    solved = calibrate_weight(
                        name, weight.to(work_device(site)), layout, recipe, moments
                    )
                except torch.OutOfMemoryError:
                    solved = None  # tried again once the error has let go of its tensors
                solved = solved or calibrate_weight(name, weight.cpu(), layout, recipe, moments)
                self._install(site, solved)
                missed.discard(name)
                progress.update()
            release_freed_memory()

        inputs = [ready(self._model, batch) for batch in batches]
        with tqdm(total=len(wanted), desc="Calibrating", unit="weight") as progress:
            visit_blocks(self._model, sites, inputs, read, finish)
        return sorted(missed)

    def _matrices(self, site: Site) -> Tensor:
        return site.orientation.to_matrices(self._read(site.name).detach())

    def _install(self, site: Site, weight: PackedWeight) -> None:
        self._unsettled.discard(site.name)
        module, is_offloaded = site.module, host.is_offloaded_module(site.module)
        device = "meta" if is_offloaded else module.packed(site.attribute).qweight.device
        parts = [None if part is None else part.to(device) for part in weight.tensors]
        for name, part in zip(site.slot.names, weight.tensors, strict=True):
            if part is None:
                module._parameters.pop(name, None)
            elif is_offloaded:
                host.replace_offloaded(module, name, part)
        module.set_packed(site.attribute, PackedWeight._make([weight.layout, *parts]))


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more weights" if len(names) > 1 else "")


def _warn(note: str) -> None:
    warnings.warn(f"hf_quant: {note}", stacklevel=4)
