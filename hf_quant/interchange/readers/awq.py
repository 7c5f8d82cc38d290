"""AWQ checkpoints in the GEMM layout, from AutoAWQ, GPTQModel and AutoRound.

`qweight` [K, N / 8] and `qzeros` [groups, N / 8] both run along the outputs, even ones first.
"""

import torch
from torch import Tensor

from hf_quant_kernels.formats import PackedWeight
from hf_quant_kernels.formats.bitstream import split_stream

from ..codes import groups_for
from ..stored_model import StoredModel
from .base import FLOATS, Layer, Reader, check_settings, pack_layer, require_group_size
from .gptq import IGNORED, PLAIN_INTEGERS

LAYOUTS = ("gemm", None)


class AwqReader(Reader):
    parts = ("qweight", "scales", "qzeros")

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        check_settings(
            "quantization_config",
            stored.quantization,
            [*IGNORED, "group_size", "zero_point", "sym"],
            {
                "bits": (4,),
                **dict.fromkeys(("version", "format", "checkpoint_format"), LAYOUTS),
                **PLAIN_INTEGERS,
            },
        )
        size = stored.quantization.get("group_size")
        self.group_size = require_group_size("quantization_config.group_size", size)

    def read(self, layer: Layer) -> PackedWeight:
        qweight = self.part(layer, "qweight", [torch.int32], layer.columns, None)
        groups, words = groups_for(layer.columns, self.group_size), qweight.shape[1]
        scales = self.part(layer, "scales", FLOATS, groups, words * 8)
        qzeros = self.part(layer, "qzeros", [torch.int32], groups, words)
        return pack_layer(
            layer, "int4", self.group_size, _by_row(qweight), scales.T, _by_row(qzeros)
        )


def _by_row(words: Tensor) -> Tensor:
    fields = split_stream(words, 4, words.shape[1] * 8)
    return fields.unflatten(1, (-1, 2, 4)).mT.flatten(1).T
