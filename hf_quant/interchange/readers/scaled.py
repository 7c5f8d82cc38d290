"""Weights that keep their float key, with scales beside them: `fp8`, ModelOpt and Quark.

A weight is a matrix or a stack of experts. Its elements are bytes, or each row is one run of bits.
The settings give the ways in which it may be stored, and its headers show which one it is.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.formats import PER_ROW
from hf_quant_kernels.formats.bitstream import split_stream
from hf_quant_kernels.formats.microscaling import BLOCK_SIZE, decode_e8m0
from hf_quant_kernels.formats.nvfp4 import E4M3

from ...config.manifest import CheckpointError
from ..codes import FLOAT8, Codes, Scheme, groups_for
from ..stored_model import Stored
from .base import FLOATS, Found, Layer, Reader, refuse
from .names import is_expert

# What may follow a module's name and a dot, or a stack's key and an underscore.
SCALES = ("weight_scale_inv", "weight_scale", "scale", "scale_inv", "qscale_weight")
MATRIX_SCALE, COLUMN_SCALE = "weight_scale_2", "pre_quant_scale"
ACTIVATION_SCALES = ("input_scale", "activation_scale", "qscale_act", "output_scale")
CACHE_OFFSETS = (".k_proj.k_bias", ".v_proj.v_bias")
SMOOTHED = "its inputs are scaled by a pre_quant_scale"

BYTES = (torch.uint8, torch.int8)
E8M0 = (torch.uint8, torch.float8_e8m0fnu)
FLOAT8_NAMES = {dtype: name for name, dtype in FLOAT8.items()}


class Storage(NamedTuple):
    """One way to store a weight."""

    scheme: Scheme
    block_rows: int = 1  # How many rows share a scale.

    @property
    def code_dtypes(self) -> tuple[torch.dtype, ...]:
        if self.scheme.weights in FLOAT8:
            return tuple(FLOAT8_NAMES)
        return {"int8": (torch.int8,), "int4": (torch.uint8,)}.get(self.scheme.weights, BYTES)

    @property
    def scale_dtypes(self) -> tuple[torch.dtype, ...]:
        floats = (*FLOATS, *E8M0) if self.scheme.weights in FLOAT8 else FLOATS
        return {"e8m0": E8M0, E4M3: (torch.float8_e4m3fn,)}.get(self.scheme.scale_dtype, floats)

    @property
    def pairs_rows(self) -> bool:
        """Whether a byte holds a column's codes of two rows, as ModelOpt packs int4."""
        return self.scheme.weights == "int4"


def fp8(block_rows: int = 1, block_columns: int = PER_ROW, weights: str = "fp8_e4m3") -> Storage:
    """FP8 in blocks. The default has a scale for each row or for the whole matrix.

    Scales are widened to float32, so that the settings alone give the format. MXFP8 has many
    more, and bfloat16 holds those.
    """
    scale_dtype = "bfloat16" if (block_rows, block_columns) == (1, BLOCK_SIZE) else "float32"
    return Storage(Scheme(weights, block_columns, True, scale_dtype), block_rows)


def nvfp4(group_size: int = 16) -> Storage:
    return Storage(Scheme("nvfp4", group_size, True, E4M3))


MXFP4 = Storage(Scheme("mxfp4", BLOCK_SIZE, True, "e8m0"))


class Fit(NamedTuple):
    """How a layer's tensors are to be read."""

    storage: Storage
    is_transposed: bool
    rows: int
    grid: tuple[int, int, int]  # The scales' experts, rows and columns. A size of 1 is shared.
    section: int  # Blocks of rows start afresh after this many.


class ScaledReader(Reader):
    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        self.storages: list[Storage] = []
        # These tools write the cache's scales even where the settings in config.json omit it.
        self.drops_cache = True

    @abstractmethod
    def expected_storage(self, layer: Layer) -> Storage | None:
        """How the settings say that a layer is stored, or None if it is float."""

    def candidates(self, layer: Layer) -> Sequence[Storage]:
        """The ways in which a layer may be stored. The first that fits its headers counts."""
        return self.storages

    def sections(self, layer: Layer, rows: int) -> Sequence[int]:
        """The numbers of rows that may have been quantized as one matrix."""
        return (rows,)

    def expected_scheme(self, layer: Layer) -> Scheme | None:
        storage = self.expected_storage(layer)
        return storage and storage.scheme

    def weights(self) -> dict[str, list[str]]:
        tensors, found = self.stored.tensors, {}
        for key in tensors:
            start = f"{key.removesuffix('.weight')}." if key.endswith(".weight") else f"{key}_"
            if len(tensors.shape(key)) < 2 or not any(start + part in tensors for part in SCALES):
                continue
            if tensors.meta_tensor(key).dtype.itemsize == 1:
                parts = (*SCALES, MATRIX_SCALE, COLUMN_SCALE, *ACTIVATION_SCALES)
                found[key] = [key, *(start + part for part in parts if start + part in tensors)]
        return found

    def is_dropped(self, key: str) -> bool:
        is_scale = key.rpartition(".")[2] in ACTIVATION_SCALES and bool(self.dropped)
        return is_scale or key.endswith(CACHE_OFFSETS) or super().is_dropped(key)

    def key(self, layer: Layer, part: str) -> str:
        if layer.name not in self.stored.tensors:
            return super().key(layer, part)
        return layer.name if part == "weight" else f"{layer.name}_{part}"

    def _scale_part(self, layer: Layer) -> str:
        parts = [part for part in SCALES if self.has(layer, part)] or ["weight_scale"]
        if len(parts) > 1:
            refuse(layer.name, f"it has both {parts[0]} and {parts[1]}")
        return parts[0]

    def _fit(self, layer: Layer) -> Fit:
        keys = [self.key(layer, part) for part in ("weight", self._scale_part(layer))]
        weight, scales = map(self.stored.tensors.meta_tensor, keys)
        is_conv1d = weight.dim() == 2 and layer.is_transposed and not is_expert(layer)
        is_free = weight.dim() == 3 or is_conv1d
        turns = (layer.is_transposed, not layer.is_transposed) if is_free else (False,)
        for storage in self.candidates(layer) if weight.dim() in (2, 3) and weight.numel() else ():
            if weight.dtype in storage.code_dtypes and scales.dtype in storage.scale_dtypes:
                fits = [self._try(layer, storage, turn, weight, scales) for turn in turns]
                if is_conv1d and all(fits):  # Tools differ in which way round they save these.
                    refuse(layer.name, "it is a square Conv1D, so its inputs' axis is unknown")
                # Only the caller knows which way round a square of bytes is.
                is_square = storage.scheme.bits == 8 and weight.shape[-1] == weight.shape[-2]
                if fit := next(filter(None, fits[:1] if is_square else fits), None):
                    return fit
        raise CheckpointError(
            f"{keys[0]} is {weight.dtype} {tuple(weight.shape)} and {keys[1]} is {scales.dtype} "
            f"{tuple(scales.shape)}, which is not {self.label} as the config describes it, for "
            f"{layer.columns} inputs."
        )

    def _try(
        self, layer: Layer, storage: Storage, is_transposed: bool, weight: Tensor, scales: Tensor
    ) -> Fit | None:
        scheme, shape = storage.scheme, tuple(scales.shape)
        *stack, rows, width = weight.shape
        if is_transposed:
            rows, width = width, rows
        bits, rows = (8, 2 * rows) if storage.pairs_rows else (scheme.bits, rows)
        if width != -(-layer.columns * bits // 8):
            return None
        experts, groups = math.prod(stack), groups_for(layer.columns, scheme.group_size)
        if scheme.group_size == PER_ROW:
            if not is_transposed and len(shape) == weight.dim() and shape[-1] != 1:
                return None  # These run along the columns.
            for grid in ((experts, rows, 1), (experts, 1, 1), (1, 1, 1)):
                if _squeezed(shape) == _squeezed(grid):
                    return Fit(storage, is_transposed, rows, grid, rows)
            return None
        if len(shape) == 4 and not stack:  # ModelOpt keeps an axis of 1 for each block's own.
            shape = shape[::2] if shape[1::2] == (1, 1) else ()
        for section in self.sections(layer, rows):
            blocks = rows // section * groups_for(section, storage.block_rows)
            if shape == (*stack, *((groups, blocks) if is_transposed else (blocks, groups))):
                if scheme.scale_dtype == "bfloat16" and scales.dtype not in E8M0:
                    storage = storage._replace(scheme=scheme._replace(scale_dtype="float32"))
                return Fit(storage, is_transposed, rows, (experts, blocks, groups), section)
        return None

    def find(self, layer: Layer) -> Found:
        fit, weight = self._fit(layer), self.stored.tensors.meta_tensor(self.key(layer, "weight"))
        scheme, experts = fit.storage.scheme, len(weight) if weight.dim() == 3 else None
        if weight.dtype in FLOAT8_NAMES:
            scheme = scheme._replace(weights=FLOAT8_NAMES[weight.dtype])
        if scheme.weights == "nvfp4":
            shape = self.header(layer, MATRIX_SCALE, FLOATS).shape
            if _squeezed(shape) not in ((), (experts,)):
                raise CheckpointError(
                    f"{self.key(layer, MATRIX_SCALE)} has shape {tuple(shape)}, but each matrix "
                    "needs one value."
                )
        # Beside int4, this tensor is the scale of a further rounding to FP8 as the model runs.
        elif self.has(layer, MATRIX_SCALE) and not fit.storage.pairs_rows:
            refuse(self.key(layer, MATRIX_SCALE), f"{scheme.weights} has no such tensor")
        if not self.has(layer, COLUMN_SCALE):
            return Found(scheme, fit.rows, experts)
        self.header(layer, COLUMN_SCALE, FLOATS, layer.columns)
        return Found(scheme, fit.rows, experts, SMOOTHED)

    def matrices(self, layer: Layer, found: Found) -> Iterator[Codes]:
        fit, experts = self._fit(layer), found.experts or 1
        weight = self.part(layer, "weight").view(torch.uint8)
        weight = weight.view(experts, *weight.shape[-2:])
        scales = _scales(self.part(layer, self._scale_part(layer)), found.scheme)
        if fit.is_transposed:
            weight, scales = weight.mT, scales.view(fit.grid[0], fit.grid[2], fit.grid[1]).mT
        scales = scales.reshape(fit.grid).expand(experts, -1, -1)
        factors: Sequence[Tensor | None] = [None] * experts
        if found.scheme.weights == "nvfp4":
            factors = self.part(layer, MATRIX_SCALE).float().flatten().expand(experts).unbind()
        column_scale = self.part(layer, COLUMN_SCALE) if found.obstacle else None
        block_of_row = _block_of_row(fit)
        for matrix, grid, factor in zip(weight, scales, factors, strict=True):
            codes = _codes(matrix, fit.storage, layer.columns)
            yield Codes(codes, grid[block_of_row], matrix_scale=factor, column_scale=column_scale)


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _block_of_row(fit: Fit) -> Tensor:
    rows, size = torch.arange(fit.rows), fit.storage.block_rows
    if fit.grid[1] == 1:
        return torch.zeros_like(rows)
    return rows // fit.section * groups_for(fit.section, size) + rows % fit.section // size


def _scales(stored: Tensor, scheme: Scheme) -> Tensor:
    if scheme.scale_dtype in ("e8m0", E4M3):
        return stored.view(torch.uint8)
    scales = decode_e8m0(stored.view(torch.uint8)) if stored.dtype in E8M0 else stored
    return scales.to(getattr(torch, scheme.scale_dtype))


def _codes(matrix: Tensor, storage: Storage, columns: int) -> Tensor:
    """A matrix's codes from its bytes. Integers are stored as two's complement."""
    scheme = storage.scheme
    if storage.pairs_rows:
        return split_stream(matrix.T, 4, 2 * len(matrix)).T ^ 8
    if scheme.bits < 8:
        return split_stream(matrix, scheme.bits, columns)
    return matrix ^ 0x80 if scheme.weights == "int8" else matrix
