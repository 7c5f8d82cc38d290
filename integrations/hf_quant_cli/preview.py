"""The report on a model that has not been loaded, made from its meta model."""

from dataclasses import replace

from hf_quant import host
from hf_quant.config import HfQuantConfig
from hf_quant.plan import Plan
from hf_quant.plan.budget import Budget
from hf_quant.quantizer import HfQuantQuantizer
from hf_quant.reporting import Report, report
from hf_quant_kernels.formats import PackedWeight


def preview(plan: Plan, config: HfQuantConfig | None) -> Report:
    """What `report` would say once the plan was carried out. The plan's meta model is changed."""
    model = plan.model
    if config:
        plan.pack(config.backend, lambda name: PackedWeight.empty(plan.layouts[name], "meta"))
        host.set_quantizer(model, HfQuantQuantizer(config))  # `report` reads its settings.
    for name, parameter in model.named_parameters():
        # A load keeps some parameters in float32, whatever the model's dtype.
        if parameter.is_floating_point() and host.is_kept_in_float32(model, name, parameter.dtype):
            parameter.data = parameter.data.float()
    # Fusion is left out, as it is set up only on a model that has its weights.
    return replace(report(model), fusion=())


def preview_quantizing(plan: Plan, config: HfQuantConfig) -> Report:
    """`preview`, in which each layer whose format `target_bits` will choose has its even share."""
    shares = {} if config.target_bits is None else Budget(plan, config).allowances
    whole = preview(plan, config)
    entries = (
        replace(each, format="to be chosen", nbytes=int(shares[each.name]))
        if each.name in shares
        else each
        for each in whole.entries
    )
    return replace(whole, entries=tuple(entries))
