"""Launches attention over a quantized cache. `reference/attention.py` gives the signature."""

import torch
from torch import Tensor

from ..blocks import Scoring
from ..formats.cache_codes import CODE_BLOCK, BlockLayout, CodedSpan
from ..implementation import Kernel, Request
from .attention_variants import QUERIES, AttentionSettings
from .code import tile_for
from .device import coded_attention
from .launch import Launcher, ceil_div, float_bits
from .tiles import Card

# One token's few queries would leave most of a GPU idle, so the cache is cut into enough parts to
# give each processor this many programs.
PROGRAMS_PER_PROCESSOR = 4
JOINED_PARTS = 16  # the parts that `join_parts` takes in one step


def build_attention(request: Request, settings: AttentionSettings, card: Card) -> Kernel:
    bits, key_size, value_size, mask_dtype = settings[:4]
    layout = BlockLayout(bits, key_size, value_size, request.dtype)
    key_tile, value_tile = tile_for(key_size), tile_for(value_size)
    is_added = mask_dtype is not None and mask_dtype.is_floating_point
    constants = {
        "BITS": bits,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "CHANNELS": min(key_tile, 64),
        "VALUE_TILE": value_tile,
        "KEY_WORDS": layout.key_words,
        "WORDS": layout.words,
        "QUERIES": QUERIES,
        "PARTS": JOINED_PARTS,
        "HAS_CAP": settings.has_soft_cap,
        "LOWEST": torch.finfo(mask_dtype).min if mask_dtype and is_added else None,
        "IN_FLOAT32": request.dtype is torch.float32 or card.family == "turing",
    }
    join = Launcher(coded_attention.join_parts, request.device, 4, 1, None, True, **constants)
    # These cards have too few registers, or too little shared memory, for the larger tiles.
    if card.family in ("turing", "amd"):
        value_tile = min(value_tile, 64)
        constants |= {"CHANNELS": min(key_tile, 32), "VALUE_TILE": value_tile}
    warps = 8 if value_tile > 64 or card.family == "turing" else 4
    registers = None if card.family == "amd" else 255
    attend = Launcher(
        coded_attention.attend_to_part, request.device, warps, 1, registers, True, **constants
    )

    def run(
        query: Tensor,
        coded: CodedSpan,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        scoring: Scoring,
    ) -> Tensor:
        (batch, heads, tokens, _), (_, key_heads, floats, _) = query.shape, keys.shape
        sharing, blocks = heads // key_heads, coded.blocks.contiguous()
        if _row_strides(keys) is None or _row_strides(keys) != _row_strides(values):
            keys, values = (
                each.clone(memory_format=torch.contiguous_format) for each in (keys, values)
            )
        programs = batch * key_heads * ceil_div(tokens * sharing, QUERIES)
        programs *= ceil_div(value_size, value_tile)
        coded_blocks = coded.end // CODE_BLOCK - coded.first // CODE_BLOCK if coded.length else 0
        float_blocks = ceil_div(floats, CODE_BLOCK)
        wanted_parts = ceil_div(PROGRAMS_PER_PROCESSOR * card.processors, programs)
        steps = ceil_div(max(coded_blocks, float_blocks), wanted_parts)
        coded_parts = ceil_div(coded_blocks, steps)
        parts = coded_parts + ceil_div(float_blocks, steps)
        out = query.new_empty((batch, tokens, heads, value_size))
        sums, totals = (
            query.new_empty((batch, tokens, heads, parts, size), dtype=torch.float32)
            for size in (value_size, 2)
        )
        mask_strides = (0, 0, 0) if mask is None else _broadcast_strides(mask)
        if mask is not None and not is_added:
            mask = mask.view(torch.uint8)
        attend(
            (programs, parts),
            *(query.transpose(1, 2).contiguous(), blocks, blocks.view(request.dtype), keys, values),
            *(mask, sums, totals, key_heads * blocks.shape[2], blocks.shape[2]),
            *(*(_row_strides(keys) or ()), *mask_strides, key_heads, sharing, tokens),
            *(coded.first, coded.end, floats, int(is_causal)),
            *(float_bits(scoring.scale), float_bits(scoring.soft_cap or 0), coded_parts, steps),
        )
        grid, joins = (batch * tokens * heads, 1), ceil_div(parts, JOINED_PARTS)
        join(grid, sums, totals, scoring.sinks, out, heads, parts, joins)
        return out

    return run


def _row_strides(tensor: Tensor) -> tuple[int, int] | None:
    """The strides of the batch and the heads in positions, or None if they are not whole."""
    (batch, head, position, _), size = tensor.stride(), tensor.shape[3]
    is_whole = position == size and batch % size == head % size == 0
    return (batch // size, head // size) if is_whole else None


def _broadcast_strides(mask: Tensor) -> tuple[int, ...]:
    return tuple(mask.stride(axis) if mask.shape[axis] > 1 else 0 for axis in range(3))
