"""Fused experts of the families that do not use Transformers' common interface."""

from typing import Any

import torch
from torch import Tensor, nn

from .experts import PackedExperts, PackedStack
from .low_rank import Updates
from .module import Orientation


class PackedLlama4Experts(PackedStack):
    """Llama 4 hands every token to every expert, as zeros where it was not routed."""

    rows_follow_tokens = False
    act_fn: nn.Module
    hidden_size: int
    num_experts: int

    @staticmethod
    def accepts(module: Any) -> dict[str, Orientation] | None:
        if _class_name(module) != "Llama4TextExperts":
            return None
        return dict.fromkeys(("gate_up_proj", "down_proj"), Orientation(transposed=True))

    def forward(self, hidden_states: Tensor, updates: Updates | None = None) -> Tensor:
        project = self.projection(updates)
        x = hidden_states.reshape(-1, self.hidden_size)
        ids = torch.arange(len(x), device=x.device) // max(len(x) // self.num_experts, 1)
        ids = torch.where((x != 0).any(-1), ids, -1)  # the kernel skips rows whose id is -1
        gate, up = project("gate_up_proj", x, ids).chunk(2, -1)
        return project("down_proj", up * self.act_fn(gate), ids)


class PackedSortedExperts(PackedStack):
    """One projection of tokens that arrive sorted by expert, with each expert's count."""

    rows_follow_tokens = False
    TRANSPOSED = {"JetMoeParallelExperts": False, "AriaGroupedExpertsGemm": True}  # noqa: RUF012

    @staticmethod
    def accepts(module: Any) -> dict[str, Orientation] | None:
        transposed = PackedSortedExperts.TRANSPOSED.get(_class_name(module))
        return None if transposed is None else {"weight": Orientation(transposed)}

    def forward(self, inputs: Tensor, counts: Any, updates: Updates | None = None) -> Tensor:
        project = self.projection(updates)
        ends = torch.as_tensor(counts, device=inputs.device).long().cumsum(0)
        rows = torch.arange(len(inputs), device=inputs.device)
        return project("weight", inputs, torch.bucketize(rows, ends, right=True))


class PackedSharedExperts(PackedStack):
    """Inkling's shared experts: every token passes through all of them, each with a weight."""

    act_fn: nn.Module
    n_shared_experts: int

    @staticmethod
    def accepts(module: Any) -> dict[str, Orientation] | None:
        if _class_name(module) != "InklingSharedExperts":
            return None
        return dict.fromkeys(("gate_proj", "up_proj", "down_proj"), Orientation())

    def forward(
        self, hidden_states: Tensor, gammas: Tensor, updates: Updates | None = None
    ) -> Tensor:
        project = self.projection(updates)
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        ids = torch.arange(self.n_shared_experts, device=x.device).expand(len(x), -1)
        hidden = self.act_fn(project("gate_proj", x, ids)) * project("up_proj", x, ids)
        hidden = (hidden * gammas.reshape(*ids.shape, 1)).to(x.dtype)
        rows = project("down_proj", hidden.flatten(0, 1), ids.flatten())
        return rows.unflatten(0, ids.shape).sum(1).view_as(hidden_states)


class PackedStepExperts(PackedExperts):
    """Step 3.7 in older Transformers. It follows the common interface, but lacks its flags."""

    has_gate, has_bias = True, False

    @staticmethod
    def accepts(module: Any) -> dict[str, Orientation] | None:
        if _class_name(module) != "Step3p7Experts" or hasattr(module, "is_transposed"):
            return None
        return dict.fromkeys(("gate_up_proj", "down_proj"), Orientation())


class PackedLongcatExperts(PackedStack):
    """LongCat in older Transformers, where ids past the routed experts mean the identity."""

    act_fn: nn.Module
    num_routed_experts: int

    @staticmethod
    def accepts(module: Any) -> dict[str, Orientation] | None:
        if _class_name(module) != "LongcatFlashExperts" or not hasattr(module, "identity_expert"):
            return None
        return dict.fromkeys(("gate_up_proj", "down_proj"), Orientation())

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        updates: Updates | None = None,
    ) -> Tensor:
        project = self.projection(updates)
        is_routed = top_k_index < self.num_routed_experts
        ids = torch.where(is_routed, top_k_index, -1)
        gate, up = project("gate_up_proj", hidden_states, ids).flatten(0, 1).chunk(2, -1)
        rows = project("down_proj", self.act_fn(gate) * up, ids.flatten())
        rows = torch.where(
            is_routed[..., None], rows.unflatten(0, ids.shape), hidden_states[:, None]
        )
        return (rows * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


class DbrxRouting(nn.Module):
    """Replaces DBRX's `DbrxExperts`, whose `forward` slices float weights out of its child."""

    mlp: nn.Module
    float_class: type[nn.Module]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        rows = self.mlp(hidden_states.reshape(-1, hidden_states.shape[-1]), top_k_index)
        out = (rows * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)
        return out.view(len(hidden_states), -1, out.shape[-1])


class PackedDbrxGlu(PackedStack):
    """DBRX's experts. Their weights are in a child of the module that routes the tokens."""

    parent_class = DbrxRouting
    activation_fn: nn.Module

    @staticmethod
    def accepts(module: Any) -> dict[str, Orientation] | None:
        if _class_name(module) != "DbrxExpertGLU":
            return None
        count = module.moe_num_experts
        return {
            name: Orientation(name == "w2", merged_experts=count) for name in ("w1", "v1", "w2")
        }

    def forward(self, x: Tensor, ids: Tensor, updates: Updates | None = None) -> Tensor:
        project = self.projection(updates)
        hidden = self.activation_fn(project("w1", x, ids)) * project("v1", x, ids)
        return project("w2", hidden.flatten(0, 1), ids.flatten()).unflatten(0, ids.shape)


def _class_name(module: nn.Module) -> str:
    return getattr(module, "float_class", type(module)).__name__
