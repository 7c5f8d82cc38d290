"""Reading a model's smallest modules as the values that fused operations take."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_quant_kernels.blocks import Norm, Projection
from hf_quant_kernels.formats import PackedWeight
from hf_quant_kernels.ops.block_checks import NotFusable, require

from .. import host
from ..nn.experts import gate_name
from ..nn.linear import PackedLinear
from ..nn.module import PackedModule
from .watch import Watch

# Dropout and a router's jitter run in training mode, also without gradients. And gradient
# checkpointing runs a layer first without gradients and then with them, and expects one result.
IN_TRAINING = "the model is in training mode"


class NormKind(NamedTuple):
    """How a class of RMS norm keeps its numbers."""

    epsilon: str = "variance_epsilon"  # the name of the attribute
    offset: float = 0.0  # what is added to the weight


class ModuleReader(Watch):
    """A watch that reads whole modules. It raises NotFusable for one that cannot be fused."""

    def __init__(self) -> None:
        super().__init__()
        self._backend: str | None = None

    @property
    def backend(self) -> str:
        """The `backend=` of the packed weights that were read."""
        return self._backend or "auto"

    def weight(self, module: nn.Module, name: str) -> PackedWeight | Tensor:
        """A packed weight, or a float one as the module holds it."""
        if not isinstance(module, PackedModule) or name not in module.slots:
            return self.required_tensor(module, name)
        slot = self.entry(self.setting(module, "slots"), name)
        backend = self.setting(module, "backend")
        require(slot.shard is None, "a weight is split across ranks")
        require(self._backend in (None, backend), "its weights name different backends")
        self._backend = backend
        return PackedWeight.of(slot.layout, [self.tensor(module, part) for part in slot.names])

    def required_tensor(self, module: nn.Module, name: str) -> Tensor:
        tensor = self.tensor(module, name)
        if tensor is None:
            raise NotFusable(f"a {type(module).__name__} has no parameter {name}")
        return tensor

    def number(self, module: nn.Module, name: str) -> Any:
        value = self.setting(module, name)
        require(isinstance(value, int | float), f"{type(module).__name__}.{name} is not a number")
        return value

    def linear(self, parent: nn.Module, name: str) -> Projection:
        self.require_no_adapter(parent, name)
        module = self.child(parent, name)
        forward = type(module).forward
        is_packed = forward is PackedLinear.forward and isinstance(module, nn.Linear)
        require(is_packed or forward is nn.Linear.forward, f"{name} is not a plain Linear")
        return Projection(self.weight(module, "weight"), self.tensor(module, "bias"))

    def require_no_adapter(self, parent: nn.Module, name: str) -> None:
        table = host.submodule_table(parent)
        if hasattr(table.get(name), "base_layer"):
            self.entry(table, name)
            raise NotFusable(f"{name} has an adapter")

    def norm(self, parent: nn.Module, name: str, norm_class: type, kind: NormKind) -> Norm:
        module = self.child(parent, name)
        require(type(module) is norm_class, f"{name} is not a {norm_class.__name__}")
        require(self.has_own_code(norm_class, host.NORM_METHOD), f"{name} is patched")
        if hasattr(norm_class, host.NORM_METHOD):
            require(self.setting(module, host.NORM_METHOD) is None, f"{name} is patched")
        weight, epsilon = self.required_tensor(module, "weight"), self.number(module, kind.epsilon)
        return Norm(weight, epsilon, kind.offset)

    def gate(self, parent: nn.Module, name: str) -> str:
        module = self.child(parent, name)
        gate = gate_name(module)
        if gate is None:
            raise NotFusable(f"no kernel has the activation {type(module).__name__}")
        return gate

    def require_eval(self, module: nn.Module) -> None:
        require(not self.setting(module, "training"), IN_TRAINING)
