"""Loading another tool's checkpoint, whose weights come packed already and are kept as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.formats import PackedWeight

from .. import host
from ..config import HfQuantConfig
from ..config.manifest import Manifest
from ..host.heap import release_freed_memory
from ..plan import Plan
from .packing import PackingLoad


class GivenLoad(PackingLoad):
    def __init__(
        self,
        model: PreTrainedModel,
        config: HfQuantConfig,
        device_map: Any,
        manifest: Manifest,
        read_packed: Callable[[str], PackedWeight],
        floats: dict[str, host.LazyTensor],
    ) -> None:
        plan = Plan.empty(model)
        plan.layouts |= manifest
        plan.layouts |= plan.unstored_partners(floats)
        super().__init__(model, config, device_map, plan)
        self.read_packed, self.supplied = read_packed, dict(floats)
        for name in manifest:
            # The loader gets an empty tensor, which only tells `packed` the weight's device.
            shape = self.float_state[name].shape
            empty = functools.partial(torch.empty, [0] * len(shape))
            self.supplied[name] = host.LazyTensor(shape, empty)

    def packed(self, name: str, tensor: Tensor) -> PackedWeight:
        return self.read_packed(name).map(lambda part: part.to(tensor.device))

    def finish(self) -> None:
        release_freed_memory()
