"""Quantizing a model that is already in memory."""

import copy
import warnings
from typing import TypeVar

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_kernels.formats import PackedWeight

from . import fusion, host, kv_cache
from .calibration import plan_refinement
from .config import QUANT_METHOD, HfQuantConfig
from .config.stored import warn_of_second_rounding
from .methods import quantize_weight, require_finite
from .nn.restore import put_back_as_floats, take_packed_weights
from .nn.snapshot import Snapshot
from .plan import Plan, make_plan, warn_of_surprises
from .plan.roles import is_sentence_stage
from .plan.shared_scales import share_scales
from .quantizer import HfQuantQuantizer

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model, config: HfQuantConfig | None = None) -> Model:
    """Quantize any module in place, and return it.

    If this raises or is interrupted, the model is unchanged. Otherwise a Transformers model can be
    saved, pushed and dequantized as if it had been loaded with `quantization_config=config`.
    With `requantize=True`, weights that hf_quant has packed before are decoded one at a time.
    """
    config = _checked(model, HfQuantConfig() if config is None else config)
    before = Snapshot(model)
    try:
        _quantize(model, config)
        return model
    except BaseException:
        before.restore()
        raise


def _quantize(model: nn.Module, config: HfQuantConfig) -> None:
    earlier = {}
    if config.requantize:
        fusion.remove(model)
        earlier = take_packed_weights(model)
    plan = make_plan(model, config)
    # A partly packed model is accepted, so that layers that a merge made float can be packed again.
    if not plan.layouts and any(site.is_packed for site in plan.sites.values()):
        raise ValueError(
            "The model is already quantized. Pass requantize=True to round it a second time."
        )
    floats = {name: model.get_parameter(name) for name in plan.layouts if name not in earlier}
    devices = {name: [(earlier.get(name) or floats[name]).device] for name in plan.layouts}
    plan.check_backend(config.backend, devices)
    warn_of_surprises(plan, config)
    if not plan.layouts and not earlier:
        return
    if earlier:
        warn_of_second_rounding("hf_quant")
    _warn_of_own_saving(model, plan)
    for name, weight in floats.items():
        require_finite(name, weight)
    put_back_as_floats(model, {name: earlier[name] for name in earlier.keys() - plan.layouts})

    def read_float(name: str) -> Tensor:
        return earlier[name].decode() if name in earlier else floats[name]

    share_scales(plan, config, plan.layouts, read_float)
    refinement = plan_refinement(plan, config)
    if refinement:
        plan = refinement.draft

    def quantized(name: str) -> PackedWeight:
        matrices = plan.sites[name].orientation.to_matrices(read_float(name).detach())
        return quantize_weight(name, matrices, plan.layouts[name], plan.recipes[name])

    fusion.remove(model)  # Calibration must see inside every module.
    plan.pack(config.backend, quantized)
    if refinement:
        refinement.run(read_float)
    copy_configs(model)
    HfQuantQuantizer(config, pre_quantized=False).attach(model)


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
    if host.is_offloaded(model) or any(map(host.is_sharded, model.parameters())):
        raise ValueError(
            "Some of the model's weights are offloaded, sharded or on the meta device. Pass "
            "quantization_config to from_pretrained instead."
        )
    config = config.checked_copy()
    kv_cache.require_generating_model(model, config)
    return config


def _warn_of_own_saving(module: nn.Module, plan: Plan) -> None:
    """Other libraries' loaders know no packed weights, and some would leave the layers random."""
    if isinstance(module, PreTrainedModel) or is_sentence_stage(module):
        return
    if not hasattr(type(module), "save_pretrained"):
        for child in module.children():
            _warn_of_own_saving(child, plan)
    elif not {plan.sites[name].module for name in plan.layouts}.isdisjoint(module.modules()):
        warnings.warn(
            f"hf_quant: {type(module).__name__}.save_pretrained does not know quantized weights. "
            "Use hf_quant.save(module, folder) and hf_quant.load(module, folder).",
            stacklevel=4,
        )


def copy_configs(model: nn.Module) -> None:
    """Give the model its own copies of its configs, before they are marked as quantized.

    Other models may share the originals, and a rollback needs them unchanged.
    """
    copies: dict[int, object] = {}
    for _, submodel in host.submodels(model):
        copy.deepcopy(submodel.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            vars(module)["config"] = copies[id(module.config)]
