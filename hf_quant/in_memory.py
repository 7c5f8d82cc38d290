"""Quantizing a model that is already in memory."""

import copy
from typing import TypeVar

from torch import nn

from hf_quant_kernels.formats import PackedWeight

from . import host
from .calibration import Refinement
from .config import QUANT_METHOD, HfQuantConfig
from .methods import quantize_weight, require_finite
from .nn.module import frozen
from .nn.sites import drop_source, remove_slot
from .nn.ties import tie_float_weights
from .plan import Plan, make_plan, warn_of_surprises
from .quantizer import HfQuantQuantizer

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model, config: HfQuantConfig | None = None) -> Model:
    """Quantize any module in place, and return it. If this raises, the model is unchanged.

    A Transformers model can then be saved, pushed and dequantized as if it had been loaded with
    `quantization_config=config`.
    """
    config = _checked(model, HfQuantConfig() if config is None else config)
    plan = make_plan(model, config)
    # What is packed stays as it is, so that the layers that a merge made float can be quantized.
    if not plan.layouts and any(site.is_packed for site in plan.sites.values()):
        raise ValueError("The model is already quantized. Call model.dequantize() first.")
    sources = {name: model.get_parameter(name) for name in plan.layouts}
    plan.check_backend(config.backend, {name: [each.device] for name, each in sources.items()})
    warn_of_surprises(plan, config)
    refinement = Refinement.of(plan, config)
    for name, source in sources.items():
        require_finite(name, source)
    packed: dict[str, PackedWeight] = {}
    for name, source in sources.items():
        if name not in packed:
            matrices = plan.sites[name].orientation.to_matrices(source.detach())
            weight = quantize_weight(name, matrices, plan.layouts[name], plan.recipes[name])
            shared = (None if part is None else frozen(part) for part in weight.tensors)
            packed.update(
                dict.fromkeys(plan.ties[name], PackedWeight._make([weight.layout, *shared]))
            )
    if packed:
        plan.convert_modules(config.backend)
        for name, weight in packed.items():
            site = plan.sites[name]
            site.module.set_packed(site.attribute, weight)
            drop_source(site)
        try:
            if refinement:
                refinement.run(sources.__getitem__)
        except BaseException:
            _put_back(plan, sources)
            raise
        _own_configs(model)
        HfQuantQuantizer(config, pre_quantized=False).attach(model)
    return model


def _put_back(plan: Plan, sources: dict[str, nn.Parameter]) -> None:
    tie_float_weights(plan.model, (plan.sites[name] for name in sources))
    for name, source in sources.items():
        remove_slot(plan.sites[name], source)


def _checked(model: nn.Module, config: HfQuantConfig) -> HfQuantConfig:
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize takes a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(config, HfQuantConfig):
        raise TypeError(
            f"quantize takes an HfQuantConfig, such as HfQuantConfig('int4'), not {config!r}."
        )
    if config.dequantize:
        raise ValueError("dequantize=True is for loading a quantized checkpoint as a float model.")
    host.require_no_adapter_or_other_quantizer(model, QUANT_METHOD)
    if host.is_offloaded(model) or any(hasattr(each, "device_mesh") for each in model.parameters()):
        raise ValueError(
            "Some of the model's weights are offloaded, sharded or on the meta device. Pass "
            "quantization_config to from_pretrained instead."
        )
    return config._checked_copy()


def _own_configs(model: nn.Module) -> None:
    """Models that were built from one config object share it, and only this one is quantized."""
    copies: dict[int, object] = {}
    for _, submodel in host.submodels(model):
        copy.deepcopy(submodel.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            vars(module)["config"] = copies[id(module.config)]
