"""bitsandbytes' checkpoints: int8 by row, and NF4 or FP4 in blocks that run on across rows.

An int8 row stands for `weight * SCB / 127`. A 4-bit code, of which a byte's first is in its high
bits, stands for `quant_map[code] * absmax[block]`. Double quantization stores `absmax` likewise.
"""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels.formats import PER_ROW

from ...checkpoint.checks import require_shape
from ...config.manifest import CheckpointError
from ..codes import ELEMENTS_AT_ONCE, Codes, Scheme, groups_for
from ..stored_model import Stored
from .base import FLOATS, Found, Layer, Reader, refuse, require_finite
from .names import Modules, is_expert, is_head
from .settings import check_settings

INT8 = Scheme("int8", PER_ROW)
TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
FREE = ("llm_int8_skip_modules", "bnb_4bit_compute_dtype", "bnb_4bit_use_double_quant")


class BitsAndBytesReader(Reader):
    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        settings = stored.quantization
        sizes = [f"{start}load_in_{bits}bit" for bits in (4, 8) for start in ("", "_")]
        check_settings(
            "quantization_config",
            settings,
            [*FREE, *sizes, "bnb_4bit_quant_storage"],
            {"bnb_4bit_quant_type": ("nf4", "fp4", None)},
        )
        if any(map(settings.get, sizes[:2])):
            kind = (settings.get("bnb_4bit_quant_type") or "fp4").lower()
            self.label, self.scheme = (
                f"bitsandbytes {kind.upper()}",
                Scheme(f"blockwise {kind}", 64),
            )
            self.parts = (
                f"weight.quant_state.bitsandbytes__{kind}",
                *("weight", *(f"weight.{table}" for table in TABLES)),
            )
        elif any(map(settings.get, sizes[2:])):
            self.label, self.scheme = "bitsandbytes int8", INT8
            self.parts = ("SCB", "weight", "weight_format")
            self.drop("int8 activations")  # bitsandbytes rounds all but their outliers.
        else:
            refuse("quantization_config", "it has neither load_in_4bit nor load_in_8bit")
        self.declared = [self.scheme]
        self.skipped = settings.get("llm_int8_skip_modules")
        self.floats = Modules("llm_int8_skip_modules", self.skipped)

    def expected_scheme(self, layer: Layer) -> Scheme | None:
        # Only a Linear is quantized, which an expert was until Transformers 5 stacked them.
        has_stacks = not str(self.stored.config.get("transformers_version")).startswith("4.")
        if layer in self.floats or (has_stacks and is_expert(layer)):
            return None
        return None if is_head(layer) and self.skipped is None else self.scheme

    def find(self, layer: Layer) -> Found:
        if self.scheme == INT8:
            rows = len(self.header(layer, "weight", [torch.int8], None, layer.columns))
            self.header(layer, "SCB", FLOATS, rows)
            return Found(INT8, rows)
        # The bytes may be stored in any dtype, for the sake of sharding.
        packed = self.header(layer, "weight", [torch.uint8, torch.int8, *FLOATS])
        return Found(self.scheme, 2 * packed.numel() * packed.itemsize // layer.columns)

    def matrices(self, layer: Layer, found: Found) -> Iterator[Codes]:
        if self.has(layer, "weight_format") and self.part(layer, "weight_format").any():
            refuse(f"{layer.name}.weight_format", "it says that the weight is tiled for a GPU")
        codes = self.part(layer, "weight").view(torch.uint8) ^ 0x80
        yield Codes(codes, self.part(layer, "SCB").float()[:, None] / 127)

    def decode(self, layer: Layer) -> Tensor:
        if self.scheme == INT8:
            return super().decode(layer)
        state, shape = self._state(layer), (self.find(layer).rows, layer.columns)
        require_shape(layer.name, state["shape"], shape)
        count, size = shape[0] * shape[1], state["blocksize"]
        scales = self._scales(layer, state, groups_for(count, size))
        table = self._vector(layer, "quant_map", 16)
        pairs = torch.cartesian_prod(table, table)  # The two values of each byte.
        packed = self.part(layer, "weight").flatten().view(torch.uint8)
        weight = torch.zeros(len(scales) * size, dtype=torch.float32, device="cpu")
        pieces = weight.view(-1, 2)[: len(packed)].split(ELEMENTS_AT_ONCE)
        for out, some in zip(pieces, packed.split(ELEMENTS_AT_ONCE), strict=True):
            torch.index_select(pairs, 0, some.int(), out=out)
        weight.view(-1, size).mul_(scales[:, None])
        return require_finite(layer, weight[:count].view(shape))

    def _state(self, layer: Layer) -> dict[str, Any]:
        """The settings of one weight, which are stored as the bytes of JSON."""
        self.header(layer, self.parts[0], [torch.uint8], None)
        try:
            state = json.loads(bytes(self.part(layer, self.parts[0]).tolist()))
            sizes = [state["blocksize"]]
            if self.has(layer, "weight.nested_absmax"):
                sizes.append(state["nested_blocksize"])
                state["nested_offset"] = float(state["nested_offset"])
            state["shape"] = tuple(state["shape"])
            if not all(type(size) is int and 0 < size <= 4096 and size % 2 == 0 for size in sizes):
                raise ValueError(f"{sizes} are not sizes of blocks")
        except (ValueError, KeyError, TypeError) as error:
            key = self.key(layer, self.parts[0])
            raise CheckpointError(f"{key} is damaged: {error!r}.") from error
        return state

    def _scales(self, layer: Layer, state: dict[str, Any], blocks: int) -> Tensor:
        if not self.has(layer, "weight.nested_absmax"):
            return self._vector(layer, "absmax", blocks)
        size = state["nested_blocksize"]
        self.header(layer, "weight.absmax", [torch.uint8], blocks)
        values = self._vector(layer, "nested_quant_map", 256)[
            self.part(layer, "weight.absmax").int()
        ]
        scales = self._vector(layer, "nested_absmax", groups_for(blocks, size))
        return values * scales.repeat_interleave(size)[:blocks] + state["nested_offset"]

    def _vector(self, layer: Layer, table: str, size: int) -> Tensor:
        self.header(layer, f"weight.{table}", FLOATS, size)
        return self.part(layer, f"weight.{table}").float()
