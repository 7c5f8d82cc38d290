"""Fused experts that use Transformers' common interface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from hf_quant_kernels.gates import GATES
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.ops.product import experts
from hf_quant_kernels.ops.tracing import is_recording

from .. import host
from .float_product import float_product
from .low_rank import Updates
from .module import Orientation, PackedModule

# The kernels' name for each class of activation module that they can apply themselves.
_GATE_OF_CLASS: dict[type, str] = {
    type(ACT2FN[each]): name for name, gate in GATES.items() for each in gate.config_names
}


def gate_name(activation: nn.Module | None) -> str | None:
    """The kernels' name for an activation module, if they have it."""
    return _GATE_OF_CLASS.get(type(activation))


class PackedStack(PackedModule):
    """Any module that holds stacks of experts' matrices."""

    op = "experts"

    def project(self, attribute: str, x: Tensor, ids: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply each token of x [T, K] by the experts that ids [T] or [T, k] name."""
        if attribute in self.slots:
            return experts(x, self.packed(attribute), ids, bias, self.backend)
        # The user has kept this one projection float.
        orientations = self.accepts(self) or {}
        matrices = orientations[attribute].to_matrices(getattr(self, attribute))
        return float_product(x, matrices, ids, bias)

    def projection(self, updates: Updates | None) -> Callable[..., Tensor]:
        """Return a function like `project` that adds these low-rank updates to the weights."""
        if not updates:
            return self.project

        def project(attribute: str, x: Tensor, ids: Tensor, bias: Tensor | None = None) -> Tensor:
            out = self.project(attribute, x, ids, bias)
            for update in updates.get(attribute, ()):
                out = (out + update.experts(x, ids)).to(out.dtype)
            return out

        return project


class PackedExperts(PackedStack):
    has_gate: bool
    has_bias: bool
    num_experts: int

    @staticmethod
    def accepts(module: Any) -> dict[str, Orientation] | None:
        if not host.uses_experts_interface(module):
            return None
        orientation = Orientation(transposed=module.is_transposed)
        return {
            "gate_up_proj" if module.has_gate else "up_proj": orientation,
            "down_proj": orientation,
        }

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        updates: Updates | None = None,
    ) -> Tensor:
        wants_gradient = hidden_states.requires_grad or top_k_weights.requires_grad
        needs_steps = updates or (wants_gradient and torch.is_grad_enabled()) or is_recording()
        gate = None if needs_steps else self.fused_gate()
        if gate:
            up, down = self.packed("gate_up_proj"), self.packed("down_proj")
            return experts_block(
                hidden_states, up, down, top_k_index, top_k_weights, gate, self.backend
            )
        first, ids = "gate_up_proj" if self.has_gate else "up_proj", top_k_index.flatten()
        project = self.projection(updates)
        hidden = project(first, hidden_states, top_k_index, self._bias(first)).flatten(0, 1)
        rows = project("down_proj", host.apply_gate(self, hidden), ids, self._bias("down_proj"))
        if getattr(self, "has_post_expert_norm", False):
            rows = host.apply_post_expert_norm(self, rows, ids.clamp(max=self.num_experts - 1))
            rows = rows.masked_fill((ids >= self.num_experts).unsqueeze(-1), 0)
        weighted = rows.unflatten(0, top_k_index.shape) * top_k_weights.unsqueeze(-1)
        return weighted.sum(1).to(hidden_states.dtype)

    def fused_gate(self) -> str | None:
        """The kernels' name for this block's gate, if they can run the whole block at once."""
        plain = self.has_gate and not self.has_bias and not vars(self).get("has_post_expert_norm")
        if plain and len(self.slots) == 2 and host.has_default_gate(self):
            return gate_name(self._modules.get("act_fn"))
        return None

    def _bias(self, attribute: str) -> Tensor | None:
        return getattr(self, f"{attribute}_bias") if self.has_bias else None
