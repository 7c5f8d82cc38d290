"""nn.Embedding, and its subclasses that scale what it returns."""

from typing import Any

from torch import Tensor, nn

from hf_quant_kernels.ops.decode import embedding

from .module import Orientation, PackedModule


class PackedEmbedding(PackedModule, nn.Embedding):
    keeps_own_forward = True
    op = "embedding"

    @staticmethod
    def accepts(module: Any) -> dict[str, Orientation] | None:
        # `max_norm` rewrites the rows that it looks up.
        plain = isinstance(module, nn.Embedding) and module.max_norm is None
        return {"weight": Orientation()} if plain else None

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.packed(), self.slots["weight"].dtype, self.backend)
