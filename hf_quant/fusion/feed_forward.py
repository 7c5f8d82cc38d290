"""Recognising MLP and MoE blocks, in any model, and reading them.

A test input cannot prove that a block is what it seems, because a clamp or a cap does nothing to
small numbers. So a block is recognised by its code.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from hf_quant_kernels.blocks import ClampedGate, Mlp, Moe, Projection, Router
from hf_quant_kernels.ops.block_checks import NotFusable, require

from .. import host
from ..nn.experts import PackedExperts
from ..nn.module import PackedModule
from .classes import ordinary_class
from .mlp_kinds import MlpKind, kind_of_mlp
from .reading import ModuleReader

Row = TypeVar("Row")


class MoeKind(NamedTuple):
    """The names of an MoE block's submodules, beside `experts`."""

    router: str = "gate"
    shared: str | None = None
    shared_gate: str | None = None
    returns_scores: bool = False  # whether it returns the routing weights beside its result


# Each key names a class of Transformers. Its row holds for every class whose `forward` is a copy.
MOE_KINDS = {
    "mixtral:MixtralSparseMoeBlock": MoeKind(),
    "qwen3_moe:Qwen3MoeSparseMoeBlock": MoeKind(),
    "olmoe:OlmoeSparseMoeBlock": MoeKind(),
    "granitemoe:GraniteMoeMoE": MoeKind("router"),
    "qwen2_moe:Qwen2MoeSparseMoeBlock": MoeKind("gate", "shared_expert", "shared_expert_gate"),
    "deepseek_v3:DeepseekV3MoE": MoeKind("gate", "shared_experts"),
    "jamba:JambaSparseMoeBlock": MoeKind("router"),
    "flint:FlintSparseMoeBlock": MoeKind("gate", "shared_expert"),
    "mimo_v2_flash:MiMoV2FlashMoE": MoeKind(),
    "gpt_oss:GptOssMLP": MoeKind("router", returns_scores=True),
}


def _softmax_router(reader: ModuleReader, module: nn.Module, has_bias: bool = False) -> Router:
    bias = reader.tensor(module, "bias") if has_bias else None
    projection = Projection(reader.required_tensor(module, "weight"), bias)
    return Router(projection, reader.number(module, "top_k"), normalizes=True)


def _flagged_router(reader: ModuleReader, module: nn.Module) -> Router:
    normalizes = bool(reader.setting(module, "norm_topk_prob"))
    return _softmax_router(reader, module)._replace(normalizes=normalizes)


def _unnormalized_router(reader: ModuleReader, module: nn.Module) -> Router:
    return _softmax_router(reader, module)._replace(normalizes=False)


def _scaled_router(reader: ModuleReader, module: nn.Module) -> Router:
    method = reader.setting(module, "topk_method")
    require(method == "greedy", f"no kernel picks experts by the method {method!r}")
    scale = reader.number(module, "routed_scaling_factor")
    return _unnormalized_router(reader, module)._replace(scale=scale)


def _sigmoid_router(reader: ModuleReader, module: nn.Module) -> Router:
    return _flagged_router(reader, module)._replace(uses_sigmoid=True)


def _grouped_router(reader: ModuleReader, module: nn.Module) -> Router:
    return _sigmoid_router(reader, module)._replace(
        scale=reader.number(module, "routed_scaling_factor"),
        choice_bias=reader.required_tensor(module, "e_score_correction_bias"),
        groups=reader.number(module, "num_group"),
        top_groups=reader.number(module, "topk_group"),
    )


# A softmax over the best logits equals a softmax over all, of which the best are normalised.
ROUTER_KINDS: dict[str, Callable[[ModuleReader, nn.Module], Router]] = {
    "mixtral:MixtralTopKRouter": _softmax_router,
    "granitemoe:GraniteMoeTopKRouter": _softmax_router,
    "gpt_oss:GptOssTopKRouter": functools.partial(_softmax_router, has_bias=True),
    "qwen2_moe:Qwen2MoeTopKRouter": _flagged_router,
    "qwen3_moe:Qwen3MoeTopKRouter": _flagged_router,
    "olmoe:OlmoeTopKRouter": _flagged_router,
    "qwen3_5_moe:Qwen3_5MoeTopKRouter": _softmax_router,
    "jamba:JambaTopKRouter": _unnormalized_router,
    "flint:FlintTopKRouter": _sigmoid_router,
    "deepseek_v2:DeepseekV2TopkRouter": _scaled_router,
    "deepseek_v3:DeepseekV3TopkRouter": _grouped_router,
}


def _row_for(module_class: type, table: dict[str, Row]) -> Row | None:
    # The class's own row comes first, because looking at another imports its model.
    names: Iterable[str] = sorted(table, key=lambda name: module_class.__name__ not in name)
    forward = getattr(module_class, "forward", None)
    copies = (name for name in names if host.is_copy_of(forward, f"{name}.forward"))
    return table.get(next(copies, ""))


def mlp_kind(module: nn.Module) -> MlpKind | None:
    is_candidate = "down_proj" in host.submodule_table(module)
    return kind_of_mlp(ordinary_class(module).forward) if is_candidate else None


def has_experts(module: nn.Module) -> bool:
    experts = host.submodule_table(module).get("experts")
    return experts is not None and host.uses_experts_interface(experts)


def moe_kind(module: nn.Module) -> MoeKind | None:
    return _row_for(ordinary_class(module), MOE_KINDS) if has_experts(module) else None


def read_feed_forward(reader: ModuleReader, module: nn.Module) -> Mlp | Moe:
    reader.require_no_adapter(module, "experts")
    if kind := moe_kind(module):
        return _read_moe(reader, module, kind)
    if "experts" in host.submodule_table(module):
        reader.child(module, "experts")  # the block may be a known one again once they change
    return _read_mlp(reader, module)


def _read_mlp(reader: ModuleReader, module: nn.Module) -> Mlp:
    kind = mlp_kind(module)
    if kind is None:
        raise NotFusable(f"{type(module).__name__} is not a known kind of MLP or MoE block")
    up = tuple(reader.linear(module, name) for name in kind.up)
    return Mlp(up, reader.linear(module, "down_proj"), reader.gate(module, kind.activation))


def _read_moe(reader: ModuleReader, module: nn.Module, kind: MoeKind) -> Moe:
    reader.require_no_adapter(module, kind.router)
    router = reader.child(module, kind.router)
    read_router = _row_for(type(router), ROUTER_KINDS)
    if read_router is None:
        raise NotFusable(f"{type(router).__name__} is not a known kind of router")
    return Moe(
        read_router(reader, router),
        _read_experts(reader, reader.child(module, "experts")),
        _read_mlp(reader, reader.child(module, kind.shared)) if kind.shared else None,
        reader.linear(module, kind.shared_gate) if kind.shared_gate else None,
    )


def _read_experts(reader: ModuleReader, experts: Any) -> Mlp:
    is_packed = isinstance(experts, PackedModule)
    if not is_packed:
        _require_own_implementation(reader, reader.setting(experts, "config"))
    is_known = not is_packed or type(experts).forward is PackedExperts.forward
    is_plain = experts.has_gate and not getattr(experts, "has_post_expert_norm", False)
    require(is_known and is_plain, f"{type(experts).__name__} is not a known kind of experts")

    def stack(name: str) -> Projection:
        weight = reader.weight(experts, name)
        if isinstance(weight, Tensor) and experts.is_transposed:
            raise NotFusable("float experts are stored transposed")
        return Projection(
            weight, reader.tensor(experts, f"{name}_bias") if experts.has_bias else None
        )

    return Mlp((stack("gate_up_proj"),), stack("down_proj"), _read_expert_gate(reader, experts))


def _require_own_implementation(reader: ModuleReader, config: Any) -> None:
    """Float experts run the function that their config names, which anyone may register."""
    name = reader.attribute(config, host.EXPERTS_SETTING)
    for table in host.experts_tables():
        is_own = host.is_unpatched(reader.entry(table, name))
        require(is_own, f"another package's {name!r} implementation runs its float experts")


def _read_expert_gate(reader: ModuleReader, experts: nn.Module) -> str | ClampedGate:
    own = reader.setting(experts, host.GATE_METHOD)
    gate = reader.attribute(type(experts), host.GATE_METHOD)
    if host.has_default_gate(experts):
        return reader.gate(experts, "act_fn")
    is_clamped = own is None and host.is_copy_of(gate, f"gpt_oss:GptOssExperts.{host.GATE_METHOD}")
    require(is_clamped, f"no kernel has the gate of {type(experts).__name__}")
    return ClampedGate(reader.number(experts, "alpha"), reader.number(experts, "limit"))
