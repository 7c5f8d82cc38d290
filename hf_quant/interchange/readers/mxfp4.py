"""GPT-OSS's MXFP4 checkpoints, in which only the stacks of experts are quantized.

`_blocks` [experts, rows, groups, 16] has two codes a byte, the first in the low bits, and `_scales`
[experts, rows, groups] an E8M0 byte for each 32. The float stack is this one transposed.
"""

from collections.abc import Iterator

import torch

from hf_quant_kernels.formats.bitstream import split_stream
from hf_quant_kernels.formats.microscaling import BLOCK_SIZE

from ..codes import Codes, Scheme, groups_for
from ..stored_model import Stored
from .base import Found, Layer, Reader
from .names import Modules, is_expert
from .scaled import E8M0, MXFP4
from .settings import check_settings


class Mxfp4Reader(Reader):
    label = "MXFP4"

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        check_settings("quantization_config", stored.quantization, ["modules_to_not_convert"])
        skipped = stored.quantization.get("modules_to_not_convert")
        self.floats = Modules("modules_to_not_convert", skipped)

    def weights(self) -> dict[str, list[str]]:
        tensors = self.stored.tensors
        stacks = [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]
        return {
            stack: [key for key in (f"{stack}_blocks", f"{stack}_scales") if key in tensors]
            for stack in stacks
        }

    def key(self, layer: Layer, part: str) -> str:
        return f"{layer.name}_{part}"

    def expected_scheme(self, layer: Layer) -> Scheme | None:
        return MXFP4.scheme if is_expert(layer) and layer not in self.floats else None

    def find(self, layer: Layer) -> Found:
        shape = (None, None, groups_for(layer.columns, BLOCK_SIZE), BLOCK_SIZE // 2)
        experts, rows, groups, _ = self.header(layer, "blocks", [torch.uint8], *shape).shape
        self.header(layer, "scales", E8M0, experts, rows, groups)
        return Found(MXFP4.scheme, rows, experts)

    def matrices(self, layer: Layer, found: Found) -> Iterator[Codes]:
        blocks, scales = self.part(layer, "blocks"), self.part(layer, "scales").view(torch.uint8)
        for codes, grid in zip(blocks.flatten(-2), scales, strict=True):
            yield Codes(split_stream(codes, 4, layer.columns), grid)
