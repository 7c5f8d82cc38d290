"""What all kinds of load share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .. import host
from ..checkpoint.checks import require_shape
from ..config import HfQuantConfig
from ..nn.module import part_names
from ..nn.sites import Site
from ..plan import Plan
from .room import leave_room
from .sharding import Sharding


class Load(ABC):
    """One call of `from_pretrained`. Making it changes nothing; `prepare` changes the model."""

    reads_packed: ClassVar[bool] = False  # Whether the checkpoint holds packed tensors.

    def __init__(
        self, model: PreTrainedModel, config: HfQuantConfig, device_map: Any, plan: Plan
    ) -> None:
        if setting := host.unsupported_parallelism(model):
            raise ValueError(
                f"hf_quant supports tensor and expert parallelism, but not {setting} > 1."
            )
        self.model, self.config, self.device_map, self.plan = model, config, device_map, plan
        self.float_state = model.state_dict()
        self.conversions: list[Any] = []  # The loader is to apply these to the checkpoint's keys.
        # If these are set, the loader reads them, by the model's names, in place of the files.
        self.supplied: dict[str, host.LazyTensor] | None = None
        self.shardings: dict[str, Sharding] = {}
        self.parts: set[str] = set()  # These are the names of all the packed tensors.
        self.hooks = host.ReadingHooks(self.before_reading, self.after_reading)

    @property
    def sites(self) -> list[Site]:
        return [self.plan.sites[name] for name in self.plan.layouts]

    def prepare(self) -> None:
        """Convert the meta model's modules. Every refusal that needs no weight is made here."""
        devices = _execution_devices(self.device_map)
        self.plan.check_backend(self.config.backend, dict.fromkeys(self.plan.layouts, devices))
        self.plan.convert_modules(self.config.backend)
        self.parts = {part for name in self.plan.layouts for part in part_names(name)}
        for site in self.sites:
            site.module.is_loading = True
            if host.is_kept_in_float32(self.model, site.name, site.slot.dtype):
                site.slot.dtype = torch.float32
        self.hooks.install(self.model)
        if self.supplied is not None:
            host.supply_tensors(self.model, self.supplied)

    def rooms(self) -> tuple[int, ...]:
        """The bytes that this load would like free on each GPU, down to the least that it needs."""
        return ()

    def limit_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        """The limits for an automatic device map, given those that Transformers proposes."""
        tensors = self.model.named_parameters()
        sizes = [self.bytes_per_element(name, each) * each.numel() for name, each in tensors]
        return leave_room(max_memory, self.rooms(), sizes)

    def bytes_per_element(self, name: str, parameter: Tensor) -> float:
        """The size that a device map is to assume. A float weight that gets packed takes none."""
        return 0 if name in self.plan.layouts else parameter.element_size()

    def before_reading(self) -> None:
        for site in self.sites:
            if Sharding.applies_to(site):
                self.shardings[site.name] = Sharding(site)
                self.shardings[site.name].reserve(site.slot.layout, self.reads_packed)
        for target, source in host.declared_ties(self.model).items():
            on_disk = [host.goes_to_disk(self.device_map, name) for name in (target, source)]
            if source in self.parts and on_disk[0] != on_disk[1]:
                raise ValueError(f"{target} is tied to {source}: put both on disk, or neither.")
        for name in self.shardings:
            if len(self.plan.ties[name]) > 1:
                raise ValueError(
                    f"hf_quant cannot split {' and '.join(self.plan.ties[name])} across ranks: "
                    "they are tied. Leave them float."
                )
        if self.supplied is not None:
            self._supply_ties_on_disk(self.supplied)

    def _supply_ties_on_disk(self, supplied: dict[str, host.LazyTensor]) -> None:
        """Transformers ties floats that are in memory, but on disk each name needs its own."""
        for name, tensor in list(supplied.items()):
            for partner in self.plan.ties.get(name, ()):
                if name not in self.plan.layouts and host.goes_to_disk(self.device_map, partner):
                    supplied.setdefault(partner, tensor)

    def after_reading(self, loading_info: Any) -> None:
        host.require_tensors_taken(self.model)
        for site in self.sites:
            vars(site.module).pop("is_loading", None)
        # Transformers 5.17 compares no shapes while a quantizer is active.
        for name, tensor in self.model.state_dict().items():
            if name in self.float_state:
                require_shape(name, tensor.shape, self.float_state[name].shape)
        # Copy the tensors that are views of the checkpoint. A view keeps the whole file mapped. It
        # is also unaligned, which slows our kernels and changes the last bits of torch's results.
        for name, tensor in [*self.model.named_parameters(), *self.model.named_buffers()]:
            if tensor.is_cpu and self.is_mapped(name):
                local = host.local_tensor(tensor)
                # A storage that knows its file was put there on purpose, to save memory.
                if local.untyped_storage().filename is None:
                    local.data = local.data.clone()

    def is_mapped(self, name: str) -> bool:
        """Whether the loader may have left this tensor as a view of the checkpoint's file."""
        return True

    @abstractmethod
    def finish(self) -> None:
        """Called last, when the model is on its devices."""


def _execution_devices(device_map: Any) -> set[torch.device]:
    """Where the model will compute. Offloaded weights visit an accelerator, if one is used."""
    cpu = torch.device("cpu")
    if isinstance(device_map, str):  # It is a strategy, such as "auto".
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return {torch.device(accelerator.type, 0) if accelerator else cpu}
    devices = {torch.device(each) for each in (device_map or {}).values() if each != "disk"}
    return devices - {cpu} or {cpu}
