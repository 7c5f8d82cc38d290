"""AWQ checkpoints in the GEMM layout, from AutoAWQ, GPTQModel and AutoRound.

`qweight` [K, N / 8] and `qzeros` [groups, N / 8] both run along the outputs, even ones first.
"""

import torch
from torch import Tensor

from hf_quant_kernels.formats import PackedWeight

from ..codes import from_codes, groups_for, split_stream
from ..source import Source
from .base import FLOATS, Layer, Reader, check_settings, require_group_size
from .gptq import HISTORY, PLAIN_INTEGERS

LAYOUTS = ("gemm", None)


class AwqReader(Reader):
    parts = ("qweight", "scales", "qzeros")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        check_settings(
            "quantization_config",
            source.quantization,
            [*HISTORY, "group_size", "zero_point", "sym"],
            {
                "bits": (4,),
                **dict.fromkeys(("version", "format", "checkpoint_format"), LAYOUTS),
                **PLAIN_INTEGERS,
            },
        )
        size = source.quantization.get("group_size")
        self.group_size = require_group_size("quantization_config.group_size", size)

    def read(self, layer: Layer) -> PackedWeight:
        qweight = self.part(layer, "qweight", [torch.int32], layer.columns, None)
        groups, words = groups_for(layer.columns, self.group_size), qweight.shape[1]
        scales = self.part(layer, "scales", FLOATS, groups, words * 8)
        qzeros = self.part(layer, "qzeros", [torch.int32], groups, words)
        return from_codes("int4", self.group_size, _by_row(qweight), scales.T, _by_row(qzeros))


def _by_row(words: Tensor) -> Tensor:
    fields = split_stream(words, 4, words.shape[1] * 8)
    return fields.unflatten(1, (-1, 2, 4)).mT.flatten(1).T
