"""What would be fused if the model decoded one token now, and why the rest would not."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels.ops.block_checks import NotFusable
from hf_quant_kernels.ops.blocks import find_fused

from .. import host
from ..nn.module import PackedModule
from .attention import MARK, kind_of
from .families import family_name
from .feed_forward import has_experts
from .fused_block import FusedBlock
from .fused_layers import FusedLayerList
from .head import HeadHook
from .installing import float_head, is_installed, own_attentions


@dataclass(frozen=True)
class FusionEntry:
    """One part of a model that is fused, or that could have been."""

    name: str  # of its module
    part: str  # "layers", "MLP", "MoE block", "attention and cache" or "head"
    tier: int
    backend: str | None = None  # what runs it fused; None if it is not fused
    reason: str | None = None  # why it is not fused


def fusion_entries(model: nn.Module, is_wanted: bool) -> Iterator[FusionEntry]:
    """`is_wanted` is the config's `fused`. Parts of fused layers get no entries of their own."""
    if not is_wanted:
        yield FusionEntry("", "layers", 3, reason="fused=False")
    elif is_installed(model):
        yield from _entries(model)


def _entries(model: nn.Module) -> Iterator[FusionEntry]:
    names = {module: name for name, module in model.named_modules()}
    covered: set[nn.Module] = set()
    for _, submodel in host.submodels(model):
        if not any(isinstance(each, PackedModule) for each in submodel.modules()):
            continue
        head = float_head(submodel)
        if head and head not in covered:
            covered.add(head)
            yield _entry(names[head], "head", 1, _head_status(head))
        if attentions := list(own_attentions(submodel)):
            layers = submodel._modules.get("layers")
            entry = _entry(names[layers or submodel], "layers", 3, _layers_status(submodel))
            yield entry
            if layers and entry.backend:
                covered.update(layers.modules())
        for attention in attentions:
            if attention not in covered:
                yield _entry(
                    names[attention], "attention and cache", 1, _attention_status(attention)
                )
    for module, name in names.items():
        is_moe = has_experts(module)
        if module not in covered and (is_moe or isinstance(module, FusedBlock)):
            yield _entry(name, "MoE block" if is_moe else "MLP", 2, _block_status(module))


class _Backend(str):
    """A status that names the backend. Any other status is a reason."""


def _entry(name: str, part: str, tier: int, status: str) -> FusionEntry:
    if isinstance(status, _Backend):
        return FusionEntry(name, part, tier, backend=str(status))
    return FusionEntry(name, part, tier, reason=status)


def _one_token(module: nn.Module) -> Tensor:
    """An input like the module's. Its last matrix or stack gives the hidden state's width."""
    last = [each for each in module.modules() if hasattr(each, "down_proj")][-1]
    down: Any = last.down_proj
    weight = down if isinstance(down, Tensor) else down.weight
    width = weight.shape[-1 if getattr(last, "is_transposed", False) else -2]
    return torch.zeros(1, 1, width, dtype=weight.dtype, device=host.execution_device(last))


def _layers_status(model: Any) -> str:
    family, layers = family_name(model), model._modules.get("layers")
    if family is None:
        return f"{type(model).__name__} is not one of the families whose layers are fused"
    if not isinstance(layers, FusedLayerList):
        return "its list of layers has been replaced"
    width, device = model.config.hidden_size, host.execution_device(layers)
    x = torch.zeros(1, 1, width, dtype=model.dtype, device=device)
    fused = layers.prepare(family, x, min(len(layers._modules), model.config.num_hidden_layers))
    return fused if isinstance(fused, str) else _Backend(fused[0].backend)


def _block_status(module: nn.Module) -> str:
    if not isinstance(module, FusedBlock):
        return f"{type(module).__name__} is not a known kind of block"
    fused = module.prepare(_one_token(module))
    return fused if isinstance(fused, str) else _Backend(fused[0].backend)


def _attention_status(module: Any) -> str:
    name = getattr(getattr(module, "config", None), host.ATTENTION_SETTING, None)
    if MARK not in vars(module):
        return "the module has been replaced"
    if name not in ("sdpa", "eager"):
        return f"the attention implementation is {name!r}"
    functions = [table[name] for table in host.attention_tables() if name in table]
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if kind_of(name, functions[0] if functions else eager) is None:
        return f"its {name} attention is not of a known kind"
    weights = (getattr(each, "weight", None) for each in module.children())
    dtype = next((each.dtype for each in weights if isinstance(each, Tensor)), torch.float32)
    return _kernel_status("attention", host.execution_device(module), dtype, vars(module)[MARK])


def _head_status(head: nn.Linear) -> str:
    before, after = host.hook_tables(head)
    own = [hook for hook in before.values() if isinstance(hook, HeadHook)]
    if not own:
        return "the module has been replaced"
    if len(before) > 1 or after or "forward" in vars(head):
        return "it is offloaded" if host.is_offloaded_module(head) else "it has a hook"
    return _kernel_status("float_linear", head.weight.device, head.weight.dtype, own[0].backend)


def _kernel_status(op: str, device: torch.device, dtype: torch.dtype, backend: str) -> str:
    try:
        return _Backend(find_fused(op, device, dtype, 1, backend).implementation.name)
    except NotFusable as reason:
        return str(reason)
