"""nn.Linear and GPT-2's Conv1D."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_quant_kernels.ops.product import linear

from .low_rank import Updates
from .module import Orientation, PackedModule

# Subclasses whose own `forward` is known to be a plain product. Any other may do anything.
PLAIN_SUBCLASSES = ("FalconLinear",)


class PackedLinear(PackedModule):
    op = "linear"  # "head" on an output head, so that a backend can tell them apart

    @staticmethod
    def accepts(module: Any) -> dict[str, Orientation] | None:
        forward = type(module).forward
        if forward is nn.Linear.forward or type(module).__name__ in PLAIN_SUBCLASSES:
            return {"weight": Orientation()}
        return {"weight": Orientation(transposed=True)} if forward is Conv1D.forward else None

    def forward(self, input: Tensor, updates: Updates | None = None) -> Tensor:
        try:
            bias: Any = self._parameters["bias"]  # much quicker than the attribute
        except KeyError:
            bias = self.bias
        out = linear(input, self.packed(), bias, self.backend, self.op)
        if updates:
            for update in updates["weight"]:
                out = (out + update.linear(input)).to(out.dtype)
        return out

    def __repr__(self) -> str:
        return nn.Module.__repr__(self)  # Conv1D's own __repr__ would hide the format
