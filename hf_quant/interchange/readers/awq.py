"""AWQ checkpoints in the GEMM layout, from AutoAWQ, GPTQModel and AutoRound.

`qweight` [K, N / 8] and `qzeros` [groups, N / 8] both run along the outputs, even ones first.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hf_quant_kernels.formats.bitstream import split_stream

from ..codes import Codes, Scheme, dtype_name, groups_for
from ..stored_model import Stored
from .base import FLOATS, Found, Layer, Reader
from .gptq import IGNORED, PLAIN_INTEGERS, drop_activations
from .names import Modules, is_head, is_in_decoder
from .settings import check_settings, require_group_size

LAYOUTS = ("gemm", None)
OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class AwqReader(Reader):
    label = "AWQ"
    parts = ("qweight", "scales", "qzeros")

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        settings = {OLD_NAMES.get(key, key): each for key, each in stored.quantization.items()}
        check_settings(
            "quantization_config",
            settings,
            [*IGNORED, "group_size", "zero_point", "sym"],
            {
                "bits": (4,),
                **dict.fromkeys(("version", "format", "checkpoint_format"), LAYOUTS),
                **PLAIN_INTEGERS,
            },
        )
        drop_activations(self, settings)
        size = settings.get("group_size")
        self.group_size = require_group_size("quantization_config.group_size", size)
        self.floats = Modules("modules_to_not_convert", settings.get("modules_to_not_convert"))

    def expected_scheme(self, layer: Layer) -> Scheme | None:
        has_head = is_head(layer) and self.stored.quantization.get("lm_head")
        if layer in self.floats or not (has_head or is_in_decoder(layer)):
            return None
        return Scheme("int4", self.group_size, False, "float16")

    def find(self, layer: Layer) -> Found:
        return find_awq(self, layer, self.group_size)

    def matrices(self, layer: Layer, found: Found) -> Iterator[Codes]:
        yield awq_codes(self, layer)


def find_awq(reader: Reader, layer: Layer, group_size: int) -> Found:
    words = reader.header(layer, "qweight", [torch.int32], layer.columns, None).shape[1]
    groups = groups_for(layer.columns, group_size)
    scales = reader.header(layer, "scales", FLOATS, groups, words * 8)
    reader.header(layer, "qzeros", [torch.int32], groups, words)
    return Found(Scheme("int4", group_size, False, dtype_name(scales.dtype)), words * 8)


def awq_codes(reader: Reader, layer: Layer) -> Codes:
    qweight, scales, qzeros = (reader.part(layer, part) for part in AwqReader.parts)
    return Codes(_by_row(qweight), scales.T, _by_row(qzeros))


def _by_row(words: Tensor) -> Tensor:
    fields = split_stream(words, 4, words.shape[1] * 8)
    return fields.unflatten(1, (-1, 2, 4)).mT.flatten(1).T
