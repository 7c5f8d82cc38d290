"""A load that is asked for each packed weight as the loader reaches the float weight's name."""

from abc import abstractmethod
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.formats import PackedWeight

from .. import host
from ..config import HfQuantConfig
from ..nn.module import part_names
from ..nn.sites import drop_float_parameter, install
from ..plan import Plan
from .base import Load


class PackingLoad(Load):
    def __init__(
        self, model: PreTrainedModel, config: HfQuantConfig, device_map: Any, plan: Plan
    ) -> None:
        super().__init__(model, config, device_map, plan)
        self.arrived: set[str] = set()  # The loader has delivered these weights.

    @abstractmethod
    def packed(self, name: str, tensor: Tensor) -> PackedWeight:
        """The whole packed weight, on the device of the tensor that the loader has read for it."""

    def convert(self, name: str, tensor: Tensor, missing_keys: set[str]) -> dict[str, Tensor]:
        """What the loader is to store in place of a tensor that it has read."""
        if name not in self.plan.layouts:
            return {name: tensor}
        sharding = self.shardings.get(name)
        weight = self.packed(name, tensor)
        tensors = sharding.local_parts(weight) if sharding else weight.tensors
        converted: dict[str, Tensor] = {}
        for partner in self.plan.ties[name]:
            if partner not in self.plan.layouts or (partner != name and partner in self.arrived):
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

    def after_reading(self, loading_info: Any) -> None:
        loading_info.missing_keys -= self.parts
        super().after_reading(loading_info)

    def is_mapped(self, name: str) -> bool:
        return name not in self.parts and self.supplied is None
