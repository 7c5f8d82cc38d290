"""Loading a float checkpoint, and quantizing each tensor as it is read."""

from typing import Any

from torch import Tensor

from hf_quant_kernels.formats import PackedWeight

from .. import host
from ..calibration import Refinement
from ..host.heap import release_freed_memory
from ..methods import quantize_weight, require_finite
from ..nn.module import part_names, placeholder
from ..nn.sites import Site, drop_source, remove_slot
from ..plan import make_plan, warn_of_surprises
from .base import Load
from .rereading import SourceWeights


class QuantizingLoad(Load):
    def make_plan(self, conversions: list[Any]) -> list[Any]:
        self.plan = make_plan(self.model, self.config)
        self.arrived: set[str] = set()
        warn_of_surprises(self.plan, self.config)
        self.refinement = Refinement.of(self.plan, self.config)
        if self.refinement:
            self.source = SourceWeights(self.model, self.files, conversions)
        return conversions

    def bytes_per_element(self, name: str, parameter: Tensor) -> float:
        room = self.refinement.extra_bytes.get(name, 0) if self.refinement else 0
        return super().bytes_per_element(name, parameter) + room / max(parameter.numel(), 1)

    def before_reading(self) -> None:
        super().before_reading()
        if self.refinement and self.shardings:
            raise ValueError(
                "method='calibrated' and target_bits cannot run on a model that is split across "
                "ranks. Quantize and save in one process, then load that on all of them."
            )

    def convert(self, name: str, tensor: Tensor, missing_keys: set[str]) -> dict[str, Tensor]:
        """What the loader is to store in place of a tensor that it has read."""
        if name not in self.plan.layouts:
            return {name: tensor}
        sharding = self.shardings.get(name)
        weight = self._quantize(
            self.plan.sites[name], sharding.gather(tensor) if sharding else tensor
        )
        tensors = sharding.local_parts(weight) if sharding else weight.tensors
        converted: dict[str, Tensor] = {}
        for partner in self.plan.ties[name]:
            if partner != name and partner in self.arrived:
                continue
            site = self.plan.sites[partner]
            # The placeholders may have changed: the scales' dtype depends on the values.
            if sharding:
                sharding.reserve(weight.layout)
            elif site.slot.layout != weight.layout:
                site.module.set_packed(site.attribute, placeholder(weight.layout))
            drop_source(site)
            missing_keys.discard(partner)
            # The host ties tensors in memory, but looks each name up on disk.
            if partner == name or host.goes_to_disk(self.device_map, name):
                pairs = zip(part_names(partner), tensors, strict=True)
                converted |= {key: part for key, part in pairs if part is not None}
        self.arrived.add(name)
        return converted

    def _quantize(self, site: Site, source: Tensor) -> PackedWeight:
        self.require_shape(site.name, source)
        require_finite(site.name, source)
        if self.refinement:
            self.source.remember(site.name, source)
        matrices = site.orientation.to_matrices(source.detach())
        return quantize_weight(
            site.name, matrices, self.plan.layouts[site.name], self.plan.recipes[site.name]
        )

    def after_reading(self, loading_info: Any) -> None:
        missing = loading_info.missing_keys
        missing -= self.parts
        for site in self.sites:
            source = site.source
            if source is None:
                continue
            alone = len(self.plan.ties[site.name]) == 1 and site.name not in self.shardings
            if not alone or source.is_meta:
                raise ValueError(
                    f"Cannot quantize {site.name}: the checkpoint does not hold it as a tensor of "
                    "its own. Name it in modules_to_not_convert."
                )
            if site.name in missing or not hasattr(source, "_is_hf_initialized"):
                remove_slot(site, source)  # new, so it stays float for the user to train
            else:  # cut out of a fused tensor whose first piece stays float, so we were not asked
                site.module.set_packed(site.attribute, self._quantize(site, source))
                drop_source(site)
        super().after_reading(loading_info)

    def is_mapped(self, name: str) -> bool:
        return name not in self.parts

    def finish(self) -> None:
        if self.refinement:
            self.refinement.run(self.source.read, self.device_map)
        release_freed_memory()
