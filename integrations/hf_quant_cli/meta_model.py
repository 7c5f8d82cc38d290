"""A model without its weights, built from its config, for `report` to describe."""

import copy
from typing import Any

import torch

from hf_quant import host
from hf_quant.config import HfQuantConfig
from hf_quant.loading.prequantized import PrequantizedLoad
from hf_quant.nn.module import frozen, placeholder
from hf_quant.nn.sites import drop_source
from hf_quant.plan import Plan
from hf_quant.quantizer import HfQuantQuantizer
from hf_quant.reporting import Report, report
from hf_quant_kernels.formats import PackedWeight

from .model_ref import Source


def float_outline(source: Source) -> Any:
    """On the meta device, as a load would first build it."""
    config = copy.deepcopy(source.config)
    vars(config).pop("quantization_config", None)
    given = None if source.dtype == "auto" else getattr(torch, source.dtype)
    dtype = given or config.dtype or torch.float32
    return host.meta_model(source.model_class, config, dtype, **source.trust)


def saved_plan(model: Any, saved: HfQuantConfig) -> tuple[Plan, dict[str, str]]:
    """What a checkpoint's config says that it holds, and each weight's name in its files."""
    load = PrequantizedLoad(model, saved, None, None)
    load.make_plan(host.own_conversions(model))
    return load.plan, load.saved_names


def pack_outline(plan: Plan, config: HfQuantConfig) -> None:
    plan.convert_modules(config.backend)
    shared: dict[str, PackedWeight] = {}
    for name, layout in plan.layouts.items():
        parts = (None if part is None else frozen(part) for part in placeholder(layout).tensors)
        weight = shared.setdefault(plan.ties[name][0], PackedWeight._make([layout, *parts]))
        site = plan.sites[name]
        site.module.set_packed(site.attribute, weight)
        drop_source(site)
    vars(plan.model)["hf_quantizer"] = HfQuantQuantizer(config)  # where `report` finds the settings


def report_outline(model: Any) -> Report:
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and host.is_kept_in_float32(model, name, parameter.dtype):
            parameter.data = parameter.data.float()  # as it would be when it is read
    return report(model)
