"""compressed-tensors checkpoints, as LLM Compressor writes them.

Packed formats keep each row as one run of bits in `weight_packed`, and the rest an element a byte
in `weight`. Integers and their zeros are signed, and packed with 2^(bits - 1) added.
"""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.formats import PER_ROW, PackedWeight
from hf_quant_kernels.formats.bitstream import split_stream, words_for

from ...checkpoint.checks import require_shape
from ...config.manifest import CheckpointError
from ..codes import groups_for
from ..stored_model import StoredModel
from .base import (
    FLOATS,
    Layer,
    Reader,
    check_settings,
    pack_layer,
    refuse,
    require_group_order,
    require_group_size,
)

INTEGERS = {("int", bits): f"int{bits}" for bits in (2, 3, 4, 5, 6, 8)}
FP8 = {("float", 8): "fp8_e4m3"}
# For each of the library's storage formats, the hf_quant format of each (type, bits).
STORAGE = {
    "pack-quantized": INTEGERS,
    "int-quantized": INTEGERS,
    "naive-quantized": INTEGERS | FP8,
    "float-quantized": FP8,
    "mxfp4-pack-quantized": {("float", 4): "mxfp4"},
    "mxfp6-pack-quantized": {("float", 6): "mxfp6_e2m3"},
}
INT8_ACTIVATIONS = {
    "num_bits": 8,
    "type": "int",
    "dynamic": True,
    "symmetric": True,
    "strategy": "token",
}
IGNORED = ("observer", "observer_kwargs", "zp_dtype", "scale_dtype")


class Scheme(NamedTuple):
    storage: str
    weights: str
    bits: int
    symmetric: bool
    block_rows: int | None  # How many rows share a scale. None means that all do.
    group_size: int
    activations: str | None


class CompressedReader(Reader):
    parts = (
        *("weight_scale", "weight", "weight_packed"),
        *("weight_shape", "weight_zero_point", "weight_g_idx"),
    )

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        settings = stored.quantization
        free = ("quant_method", "version", "format", "config_groups", "ignore", "sparsity_config")
        check_settings(
            "quantization_config",
            settings,
            [*free, "quantization_status", "global_compression_ratio"],
        )
        if sparsity := settings.get("sparsity_config"):  # Dense storage needs no decoding.
            check_settings("sparsity_config", sparsity, sparsity, {"format": ("dense",)})
        groups = settings.get("config_groups")
        if not groups or not isinstance(groups, dict):
            refuse("quantization_config", "it has no config_groups")
        self.schemes: dict[str, Scheme] = {}
        for name, group in groups.items():
            scheme = _scheme(f"config_groups.{name}", group, settings.get("format"))
            self.schemes.update(dict.fromkeys(group.get("targets") or (), scheme))

    def _scheme_of(self, layer: Layer) -> Scheme:
        """The scheme of the first target that matches, in the library's order of precedence:
        exact names, then patterns in alphabetical order, then classes."""
        if len(set(self.schemes.values())) == 1:
            return next(iter(self.schemes.values()))
        names = (layer.name, layer.own_name)
        patterns = [
            target
            for target in sorted(self.schemes)
            if target.startswith("re:") and any(re.match(target[3:], name) for name in names)
        ]
        for target in (*names, *patterns, *sorted(layer.classes)):
            if target in self.schemes:
                return self.schemes[target]
        refuse(layer.name, "it is quantized, but no target in config_groups matches it")

    def read(self, layer: Layer) -> PackedWeight:
        scheme = self._scheme_of(layer)
        codes = self._codes(layer, scheme)
        if self.has(layer, "weight_shape"):
            shape = self.part(layer, "weight_shape", [torch.int64, torch.int32], 2)
            require_shape(layer.name, shape.tolist(), codes.shape)
        if self.has(layer, "weight_g_idx"):
            order = self.part(layer, "weight_g_idx", [torch.int32, torch.int64], layer.columns)
            if (order != -1).any():  # All -1 means that the columns were not reordered.
                require_group_order(f"{layer.name}.weight_g_idx", order, scheme.group_size)
        block = scheme.block_rows or len(codes)
        grid = (groups_for(len(codes), block), groups_for(layer.columns, scheme.group_size))
        dtypes = [torch.uint8] if scheme.weights.startswith("mx") else FLOATS
        scales, zeros = self._grid(layer, "weight_scale", dtypes, grid), None
        block_of_row = torch.arange(len(codes)) // block
        if not scheme.symmetric:
            zeros = self._zeros(layer, scheme, grid)[block_of_row]
        elif self.has(layer, "weight_zero_point"):
            key = f"{layer.name}.weight_zero_point"
            if self.stored.tensors.read(key).float().any():
                refuse(key, "the config says that it is symmetric, but these are not all 0")
        return pack_layer(
            layer,
            scheme.weights,
            scheme.group_size,
            codes,
            scales[block_of_row],
            zeros,
            scheme.activations,
        )

    def _codes(self, layer: Layer, scheme: Scheme) -> Tensor:
        bits, columns = scheme.bits, layer.columns
        if "pack" in scheme.storage:
            dtype, size = torch.int32, words_for(columns, bits)
            if scheme.weights.startswith("mx"):
                dtype, size = torch.uint8, -(-columns * bits // 8)
            if self.has(layer, "weight"):
                refuse(f"{layer.name}.weight", f"{scheme.storage} has no such tensor")
            return split_stream(
                self.part(layer, "weight_packed", [dtype], None, size), bits, columns
            )
        if scheme.weights.startswith("int"):
            values = self.part(layer, "weight", [torch.int8], None, columns)
            return _unsigned(f"{layer.name}.weight", values, bits)
        codes = self.part(layer, "weight", [torch.float8_e4m3fn], None, columns).view(torch.uint8)
        if ((codes & 0x7F) == 0x7F).any():
            raise CheckpointError(f"{layer.name}.weight holds NaN.")
        return codes

    def _grid(self, layer: Layer, part: str, dtypes: Any, grid: tuple[int, int]) -> Tensor:
        shape = () if grid == (1, 1) else grid  # A single value may be saved in any shape.
        tensor = self.part(layer, part, dtypes, *shape)
        require_shape(f"{layer.name}.{part}", [tensor.numel()], [grid[0] * grid[1]])
        return tensor.view(grid)

    def _zeros(self, layer: Layer, scheme: Scheme, grid: tuple[int, int]) -> Tensor:
        part, bits = "weight_zero_point", scheme.bits
        if self.part(layer, part, [torch.int8, torch.int32]).dtype == torch.int8:
            values = self._grid(layer, part, [torch.int8], grid)
            return _unsigned(f"{layer.name}.{part}", values, bits)
        packed = self.part(layer, part, [torch.int32], words_for(grid[0], bits), grid[1])
        return split_stream(packed.T, bits, grid[0]).T


def _unsigned(key: str, values: Tensor, bits: int) -> Tensor:
    codes = values.view(torch.uint8) + (1 << (bits - 1))  # The sum wraps round for negative values.
    if int(codes.max()) >> bits:
        raise CheckpointError(f"{key} holds values that do not fit in {bits} bits.")
    return codes


def _scheme(where: str, group: Any, default_storage: Any) -> Scheme:
    check_settings(where, group, ["targets", "weights", "input_activations", "format"])
    storage = group.get("format") or default_storage
    check_settings(where, {"format": storage}, limited={"format": tuple(STORAGE)})
    weights, inputs = group.get("weights"), group.get("input_activations")
    check_settings(
        f"{where}.weights",
        weights,
        [*IGNORED, "num_bits", "type", "symmetric", "group_size", "block_structure", "actorder"],
        {"strategy": ("group", "channel", "tensor", "block")},
    )
    element = (weights.get("type", "int"), weights.get("num_bits", 8))
    name = STORAGE[storage].get(element)
    if name is None:
        refuse(f"{where}.weights", f"hf_quant has no {element[0]}{element[1]} for {storage}")
    if inputs is not None:
        limited = {key: (value,) for key, value in INT8_ACTIVATIONS.items()}
        check_settings(f"{where}.input_activations", inputs, [*IGNORED, "group_size"], limited)
    rows, size = {
        "group": (1, weights.get("group_size")),
        "channel": (1, PER_ROW),
        "tensor": (None, PER_ROW),
        "block": weights.get("block_structure") or (1, None),
    }[weights["strategy"]]
    size = require_group_size(f"{where}.weights.group_size", size)
    symmetric = weights.get("symmetric", True)
    return Scheme(storage, name, element[1], symmetric, rows, size, inputs and "int8")
