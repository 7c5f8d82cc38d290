"""Where PEFT looks for weights by name. Above all, that is how LoRA reaches fused experts."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn

from hf_quant.host.patches import PEFT_PATCHES
from hf_quant.nn.embedding import PackedEmbedding
from hf_quant.nn.linear import PackedLinear
from hf_quant.nn.low_rank import LowRank, Updates
from hf_quant.nn.module import PackedModule, Slot

from ._base_weights import make_layer_float, rewrites_weight


class ParamWrapper(lora.ParamWrapper):
    """Hands LoRA's two factors to a packed layer, which multiplies each token by them.

    PEFT's own wrapper adds their product to a float copy of the weight. This class must keep that
    one's name, because PEFT recognises the wrappers by it.
    """

    def forward(
        self, x: Tensor, *args: Any, updates: Updates | None = None, **kwargs: Any
    ) -> Tensor:
        slot = packed_slot(self.get_base_layer(), self.parameter_name)
        if slot is None:  # The weight has been merged or dequantized since it was wrapped.
            handed_on = {"updates": updates} if updates else {}
            return super().forward(x, *args, **handed_on, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        names = [] if self.disable_adapters else self.active_adapters
        own = [self._update(name, slot) for name in names if name in self.lora_A]
        if own:
            updates = {**(updates or {}), self.parameter_name: own}
        return self.base_layer(x, *args, updates=updates, **kwargs)

    def _update(self, adapter: str, slot: Slot) -> LowRank:
        """The factors that PEFT's `get_delta_factors` gives, but in the adapter's own dtype."""
        a: Any = self.lora_A[adapter].weight
        b: Any = self.lora_B[adapter].weight
        left, right = b, a
        if len(slot.shape) == 3:
            a = a.unflatten(0, (self.num_experts, -1))
            b = b.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
            left, right = (b, a) if self._did_swap_in_out_features else (a.mT, b.mT)
        return slot.orientation.to_update(left, right, self.scaling[adapter])


def packed_slot(module: nn.Module, name: str) -> Slot | None:
    return module.slots.get(name) if isinstance(module, PackedModule) else None


@PEFT_PATCHES.wraps("convert_peft_config_for_transformers")
def _convert_config(
    original: Callable[..., None], peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """PEFT turns "all-linear" and the names of unfused experts into parameters' names here."""
    with _listed_as_float(model):
        original(peft_config, model, *args, **kwargs)


@PEFT_PATCHES.wraps("BaseTuner._inject_parameters")
def _inject_parameters(
    original: Callable[..., Any],
    tuner: BaseTuner,
    peft_config: Any,
    model: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with _listed_as_float(model):
        return original(tuner, peft_config, model, *args, **kwargs)


@PEFT_PATCHES.wraps("PeftModel._setup_prompt_encoder")
def _setup_prompt_encoder(
    original: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any
) -> None:
    with _listed_as_float(model):
        original(model, *args, **kwargs)


@PEFT_PATCHES.wraps("LoraModel._create_and_replace")
def _create_and_replace(
    original: Callable[..., None],
    tuner: BaseTuner,
    config: Any,
    adapter_name: str,
    target: Any,
    target_name: str,
    parent: nn.Module,
    current_key: str,
    **kwargs: Any,
) -> None:
    layer = target.get_base_layer() if isinstance(target, lora.LoraLayer) else target
    if rewrites_weight(config) and isinstance(layer, PackedLinear):
        make_layer_float(tuner.model, layer)
    slot = packed_slot(layer, kwargs.get("parameter_name") or "")
    if slot and isinstance(layer, PackedEmbedding):
        raise ValueError(
            f"{current_key} is a quantized embedding. Name its module in target_modules, not its "
            "weight in target_parameters."
        )
    if slot and slot.shard:
        raise ValueError(
            f"target_parameters cannot reach {current_key}: it is split across ranks by tensor or "
            "expert parallelism. Train with DDP or FSDP2 instead."
        )
    original(tuner, config, adapter_name, target, target_name, parent, current_key, **kwargs)
    wrapper = getattr(parent, target_name)
    if slot and type(wrapper) is lora.ParamWrapper and wrapper.base_layer is target:
        wrapper.__class__ = ParamWrapper


class _FloatListing(dict[str, Any]):
    """A module's parameters, which `named_parameters` lists as the float module's."""

    def __init__(self, module: PackedModule) -> None:
        super().__init__(module._parameters)
        parts = {name for slot in module.slots.values() for name in slot.names}
        names = dict.fromkeys([*module.float_order, *self])
        self._listed = {name: getattr(module, name, None) for name in names if name not in parts}

    def items(self) -> Any:
        return self._listed.items()


@contextlib.contextmanager
def _listed_as_float(model: nn.Module) -> Iterator[None]:
    """Make `named_parameters`, where PEFT looks for targets, list packed weights as floats."""
    packed = {each: each._parameters for each in model.modules() if isinstance(each, PackedModule)}
    try:
        for module in packed:
            module._parameters = _FloatListing(module)
        yield
    finally:
        for module, parameters in packed.items():
            module._parameters = parameters
