"""compressed-tensors checkpoints, as LLM Compressor writes them.

Packed formats keep each row as one run of bits in `weight_packed`, and the rest an element a byte
in `weight`. Integers and their zeros are signed, and packed with 2^(bits - 1) added.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.formats import PER_ROW, Format
from hf_quant_kernels.formats.bitstream import split_stream, words_for

from ...checkpoint.checks import require_shape
from ...config.manifest import CheckpointError
from ..codes import FLOAT_SCALES, Codes, Scheme, dtype_name, groups_for
from ..stored_model import Stored
from .base import FLOATS, REORDERED, Found, Layer, Reader, not_exact, refuse
from .names import TOWER, compile_pattern, is_in_tower, matches, require_names
from .settings import (
    check_scheme,
    check_settings,
    number_kind,
    require_block,
    require_group_size,
    require_object,
)

INTEGERS = {("int", bits): f"int{bits}" for bits in range(2, 9)}
FP8 = {("float", 8): "fp8_e4m3"}
# For each of the library's storage formats, the element of each (type, bits).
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


class Group(NamedTuple):
    """One of the config's groups of layers."""

    storage: str
    bits: int
    block_rows: int | None  # How many rows share a scale. None means that all do.
    is_reordered: bool
    scheme: Scheme  # Float scales may be stored in another dtype than this one's.


class CompressedReader(Reader):
    label = "compressed-tensors"

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        self.parts = (
            *("weight_scale", "weight", "weight_packed"),
            *("weight_shape", "weight_zero_point", "weight_g_idx"),
        )
        settings = stored.quantization
        free = ("format", "config_groups", "ignore", "sparsity_config", "kv_cache_scheme")
        check_settings("quantization_config", settings, free)
        if sparsity := settings.get("sparsity_config"):  # Dense storage needs no decoding.
            check_settings("sparsity_config", sparsity, sparsity, {"format": ("dense",)})
        groups = settings.get("config_groups")
        if not groups or not isinstance(groups, dict):
            refuse("quantization_config", "it has no config_groups")
        self.groups: dict[str, Group] = {}
        for name, each in groups.items():
            where = f"config_groups.{name}"
            if group := self._group(where, each, settings.get("format")):
                targets = require_names(f"{where}.targets", each.get("targets"))
                self.groups.update(dict.fromkeys(targets, group))
        if not self.groups:
            refuse("quantization_config", "none of its config_groups quantizes any weight")
        if cache := settings.get("kv_cache_scheme"):
            self.drop_cache(number_kind(cache))
        self.has_one_group = len(set(self.groups.values())) == 1
        self.ignored = set(require_names("ignore", settings.get("ignore")))
        self.patterns, self.ignored_patterns = (
            {name: compile_pattern(where, name[3:]) for name in sorted(names) if name[:3] == "re:"}
            for where, names in (("targets", self.groups), ("ignore", self.ignored))
        )
        self.knows_towers = any(map(TOWER.search, [*self.groups, *self.ignored]))

    def _group(self, where: str, group: Any, default_storage: Any) -> Group | None:
        sides = ("input_activations", "output_activations")
        check_settings(where, group, ["targets", "weights", "format", *sides])
        weights, inputs = group.get("weights"), group.get("input_activations")
        if weights is None:  # Such a group quantizes the inputs of attention.
            self.drop_cache(number_kind(inputs))
            return None
        storage = group.get("format") or default_storage
        found = _weights(where, weights, storage, self.model_dtype)
        if outputs := group.get("output_activations"):
            self.drop(f"{number_kind(outputs)} outputs")
            self._claim("output")
        if inputs is None:
            return found
        require_object(f"{where}.input_activations", inputs)
        is_int8 = all(inputs.get(key) == value for key, value in INT8_ACTIVATIONS.items())
        if is_int8 and found.scheme.weights.startswith("int"):
            return found._replace(scheme=found.scheme._replace(activations="int8"))
        self.drop(f"{number_kind(inputs)} activations")
        self._claim("input")
        return found

    def _claim(self, side: str) -> None:
        parts = [f"{side}_{part}" for part in ("scale", "zero_point", "global_scale")]
        self.parts = tuple(dict.fromkeys([*self.parts, *parts]))

    def _target_of(self, layer: Layer) -> Group | None:
        """The group of the first target that matches, in the library's order of precedence:
        exact names, then patterns in alphabetical order, then classes."""
        patterns = [target for target, each in self.patterns.items() if matches([each], layer)]
        targets = (*layer.names, *patterns, *sorted(layer.classes))
        return next((self.groups[target] for target in targets if target in self.groups), None)

    def _group_of(self, layer: Layer) -> Group:
        if self.has_one_group:
            return next(iter(self.groups.values()))
        return self._target_of(layer) or refuse(
            layer.name, "it is quantized, but no target in config_groups matches it"
        )

    def _expected_group(self, layer: Layer) -> Group | None:
        is_named = not self.ignored.isdisjoint((*layer.names, *layer.classes))
        if is_named or matches(self.ignored_patterns.values(), layer):
            return None
        # Settings that never mention a tower were made for the language model alone.
        return None if is_in_tower(layer) and not self.knows_towers else self._target_of(layer)

    def expected_scheme(self, layer: Layer) -> Scheme | None:
        group = self._expected_group(layer)
        return group and group.scheme

    def expected_format(self, layer: Layer) -> Format | None:
        if (group := self._expected_group(layer)) and group.is_reordered:
            not_exact(layer.name, REORDERED)
        return super().expected_format(layer)

    def find(self, layer: Layer) -> Found:
        group = self._group_of(layer)
        scheme, rows = group.scheme, len(self._codes_header(layer, group))
        grid = _grid(layer, group, rows)
        if scheme.scale_dtype in FLOAT_SCALES:
            scales = self._grid_header(layer, "weight_scale", FLOATS, grid)
            scheme = scheme._replace(scale_dtype=dtype_name(scales.dtype))
        else:
            self._grid_header(layer, "weight_scale", [torch.uint8], grid)
        if not scheme.symmetric:
            part = "weight_zero_point"
            if self.header(layer, part, [torch.int8, torch.int32]).dtype == torch.int8:
                self._grid_header(layer, part, [torch.int8], grid)
            else:
                self.header(layer, part, [torch.int32], words_for(grid[0], group.bits), grid[1])
        if self.has(layer, "weight_shape"):
            self.header(layer, "weight_shape", [torch.int64, torch.int32], 2)
        if self.has(layer, "weight_g_idx"):
            self.header(layer, "weight_g_idx", [torch.int32, torch.int64], layer.columns)
            if group.is_reordered:
                return Found(scheme, rows, obstacle=self.reordering(layer, "weight_g_idx", scheme))
        return Found(scheme, rows)

    def _codes_header(self, layer: Layer, group: Group) -> Tensor:
        is_integer, columns = group.scheme.weights.startswith("int"), layer.columns
        if "pack" not in group.storage:
            dtype = torch.int8 if is_integer else torch.float8_e4m3fn
            return self.header(layer, "weight", [dtype], None, columns)
        if self.has(layer, "weight"):
            refuse(f"{layer.name}.weight", f"{group.storage} has no such tensor")
        dtype = torch.int32 if is_integer else torch.uint8
        size = -(-columns * group.bits // (8 * dtype.itemsize))
        return self.header(layer, "weight_packed", [dtype], None, size)

    def _grid_header(
        self, layer: Layer, part: str, dtypes: Collection[torch.dtype], grid: tuple[int, int]
    ) -> Tensor:
        shape = () if grid == (1, 1) else grid  # A single value may be saved in any shape.
        tensor = self.header(layer, part, dtypes, *shape)
        require_shape(f"{layer.name}.{part}", [tensor.numel()], [grid[0] * grid[1]])
        return tensor

    def matrices(self, layer: Layer, found: Found) -> Iterator[Codes]:
        group = self._group_of(layer)
        codes, grid = self._codes(layer, group), _grid(layer, group, found.rows)
        if self.has(layer, "weight_shape"):
            require_shape(layer.name, self.part(layer, "weight_shape").tolist(), codes.shape)
        block_of_row = torch.arange(found.rows) // (group.block_rows or found.rows)
        zeros = self._zeros(layer, group, grid)
        yield Codes(
            codes,
            self.part(layer, "weight_scale").view(grid)[block_of_row],
            None if zeros is None else zeros[block_of_row],
            order=self.order(layer, "weight_g_idx", found.scheme),
        )

    def _codes(self, layer: Layer, group: Group) -> Tensor:
        if "pack" in group.storage:
            return split_stream(self.part(layer, "weight_packed"), group.bits, layer.columns)
        values = self.part(layer, "weight")
        if values.dtype == torch.int8:
            return _unsigned(f"{layer.name}.weight", values, group.bits)
        return values.view(torch.uint8)

    def _zeros(self, layer: Layer, group: Group, grid: tuple[int, int]) -> Tensor | None:
        part = "weight_zero_point"
        if group.scheme.symmetric:
            if self.has(layer, part) and self.part(layer, part).float().any():
                why = "the config says that it is symmetric, but these are not all 0"
                refuse(self.key(layer, part), why)
            return None
        zeros = self.part(layer, part)
        if zeros.dtype == torch.int8:
            return _unsigned(self.key(layer, part), zeros.view(grid), group.bits)
        return split_stream(zeros.T, group.bits, grid[0]).T


def _grid(layer: Layer, group: Group, rows: int) -> tuple[int, int]:
    """The shape of a layer's scales."""
    blocks = groups_for(rows, group.block_rows or rows)
    return blocks, groups_for(layer.columns, group.scheme.group_size)


def _unsigned(key: str, values: Tensor, bits: int) -> Tensor:
    codes = values.view(torch.uint8) + (1 << (bits - 1))  # The sum wraps round for negative values.
    if int(codes.max()) >> bits:
        raise CheckpointError(f"{key} holds values that do not fit in {bits} bits.")
    return codes


def _weights(where: str, weights: Any, storage: Any, model_dtype: str) -> Group:
    check_settings(where, {"format": storage}, limited={"format": tuple(STORAGE)})
    where = f"{where}.weights"
    check_scheme(
        where,
        weights,
        [*IGNORED, "num_bits", "type", "symmetric", "group_size", "block_structure", "actorder"],
        {"strategy": ("group", "channel", "tensor", "block")},
    )
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    name, symmetric = STORAGE[storage.lower()].get((kind, bits)), weights.get("symmetric", True)
    if name is None:
        refuse(where, f"{storage} holds no {kind}{bits}")
    if kind == "float" and not symmetric:
        refuse(where, "hf_quant reads no floats that have zero points")
    strategy = weights["strategy"].lower()
    rows: int | None = None if strategy == "tensor" else 1
    size = PER_ROW
    if strategy == "block":
        rows, size = require_block(f"{where}.block_structure", weights.get("block_structure"))
    elif strategy == "group":
        size = require_group_size(f"{where}.group_size", weights.get("group_size"))
    scheme = Scheme(name, size, bool(symmetric), "e8m0" if name.startswith("mx") else model_dtype)
    is_reordered = size != PER_ROW and weights.get("actorder") in ("group", "dynamic", True)
    return Group(storage.lower(), bits, rows, is_reordered, scheme)
