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
from ..nn.sites import Site, install, remove_slot
from ..plan import make_plan, warn_of_surprises
from ..plan.shared_scales import sets_with_one_scale, share_scales
from .packing import PackingLoad
from .rereading import FloatWeights


class QuantizingLoad(PackingLoad):
    def __init__(
        self,
        model: PreTrainedModel,
        config: HfQuantConfig,
        device_map: Any,
        files: list[str] | None,
        conversions: list[Any],
        decoded: dict[str, host.LazyTensor] | None = None,
    ) -> None:
        """`decoded` are the floats of a quantized checkpoint, to be read in place of its files."""
        plan = make_plan(model, config)
        warn_of_surprises(plan, config)

        def open_floats() -> FloatWeights:
            if decoded is None:
                return FloatWeights.in_files(model, files, conversions)
            return FloatWeights({name: each.read for name, each in decoded.items()})

        if sets_with_one_scale(plan, config):  # The first to arrive needs the others' extremes.
            ahead = open_floats()
            share_scales(plan, config, ahead, ahead.read)
        self.refinement = plan_refinement(plan, config)
        super().__init__(
            model, config, device_map, self.refinement.draft if self.refinement else plan
        )
        self.conversions, self.supplied = conversions, decoded
        # Calibration reads the float weights a second time.
        self.float_weights = open_floats() if self.refinement else None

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

    def packed(self, name: str, tensor: Tensor) -> PackedWeight:
        sharding = self.shardings.get(name)
        return self._quantize(
            self.plan.sites[name], sharding.gather(tensor) if sharding else tensor
        )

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
                # Where one stored tensor is split into several weights, Transformers asks only
                # whether the first is to be quantized. It was not, so this one arrived as floats.
                install([site], self._quantize(site, weight))
        super().after_reading(loading_info)

    def finish(self) -> None:
        if self.refinement and self.float_weights is not None:
            self.refinement.run(self.float_weights.read, self.device_map)
        release_freed_memory()
