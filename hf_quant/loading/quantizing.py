"""Loading a float checkpoint, and quantizing each tensor as it is read."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.formats import PackedWeight

from .. import host
from ..calibration import plan_refinement
from ..checkpoint.checks import require_shape
from ..config import HfQuantConfig
from ..host.heap import release_freed_memory
from ..methods import DEVICE_WORKSPACE_BYTES, quantize_weight, require_finite
from ..nn.module import part_names
from ..nn.sites import Site, drop_float_parameter, install, remove_slot
from ..plan import make_plan, warn_of_surprises
from .base import Load
from .rereading import FloatWeights


class QuantizingLoad(Load):
    def __init__(
        self,
        model: PreTrainedModel,
        config: HfQuantConfig,
        device_map: Any,
        files: list[str] | None,
        conversions: list[Any],
    ) -> None:
        plan = make_plan(model, config)
        warn_of_surprises(plan, config)
        self.refinement = plan_refinement(plan, config)
        super().__init__(
            model, config, device_map, self.refinement.draft if self.refinement else plan
        )
        self.conversions = conversions
        self.arrived: set[str] = set()  # The loader has delivered these float weights.
        # Calibration reads the float weights a second time.
        self.float_weights = FloatWeights(model, files, conversions) if self.refinement else None

    def rooms(self) -> tuple[int, ...]:
        # Experts that are stored one by one are in memory twice while Transformers stacks them.
        floats = max((site.slot.float_nbytes for site in self.sites), default=0)
        search = 2 * floats + DEVICE_WORKSPACE_BYTES
        calibration = self.refinement.workspace_bytes() if self.refinement else (0,)
        return tuple(max(search, each) for each in calibration)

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
            # The placeholders may need another layout, as the scales' dtype depends on the values.
            if sharding:
                sharding.reserve(weight.layout)
            elif site.slot.layout != weight.layout:
                install([site], PackedWeight.empty(weight.layout, "meta"))
            drop_float_parameter(site)
            missing_keys.discard(partner)
            # Transformers ties tensors that are in memory, but on disk each name needs its own.
            if partner == name or host.goes_to_disk(self.device_map, name):
                pairs = zip(part_names(partner), tensors, strict=True)
                converted |= {key: part for key, part in pairs if part is not None}
        self.arrived.add(name)
        return converted

    def _quantize(self, site: Site, weight: Tensor) -> PackedWeight:
        require_shape(site.name, weight.shape, self.float_state[site.name].shape)
        require_finite(site.name, weight)
        if self.float_weights is not None:
            self.float_weights.remember(site.name, weight)
        matrices = site.orientation.to_matrices(weight.detach())
        return quantize_weight(
            site.name, matrices, self.plan.layouts[site.name], self.plan.recipes[site.name]
        )

    def after_reading(self, loading_info: Any) -> None:
        missing = loading_info.missing_keys
        missing -= self.parts
        for site in self.sites:
            weight = site.float_parameter
            if weight is None:
                continue
            alone = len(self.plan.ties[site.name]) == 1 and site.name not in self.shardings
            if not alone or weight.is_meta:
                raise ValueError(
                    f"Cannot quantize {site.name}: the checkpoint does not hold it as a tensor of "
                    "its own. Name it in modules_to_not_convert."
                )
            if site.name in missing or not host.was_loaded(weight):
                remove_slot(site, weight)  # A new layer stays float, for the user to train.
            else:
                # Transformers asks only whether a fused tensor's first output is to be quantized.
                # That one is not, so this one arrived as floats.
                install([site], self._quantize(site, weight))
        super().after_reading(loading_info)

    def is_mapped(self, name: str) -> bool:
        return name not in self.parts

    def finish(self) -> None:
        if self.refinement and self.float_weights is not None:
            self.refinement.run(self.float_weights.read, self.device_map)
        release_freed_memory()
