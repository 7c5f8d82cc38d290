"""Compile the launches of fused decoder layers for a GPU that is not here."""

import torch
from machine_code import Compiled, card, compiling_for

from gpu.layer_cases import LayerCase, layer_of
from hf_quant_kernels import PackedWeight, Request
from hf_quant_kernels.blocks import Positions
from hf_quant_kernels.choose import size_class
from hf_quant_kernels.implementation import NotFusable
from hf_quant_kernels.triton.layers import stages
from hf_quant_kernels.triton.layers.attention import Cached, Place
from hf_quant_kernels.triton.layers.steps import Steps

META, CAPACITY = torch.device("meta"), 1024


def compile_layers(target: str, case: LayerCase) -> list[Compiled]:
    """Every launch of a stack of two layers, or none if this card does not fuse the case. Only the
    first layer gets a quantized cache, whose own attention has other cases."""

    def empty(*shape: int, dtype: torch.dtype = case.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=META)

    layer = layer_of(case, lambda layout: PackedWeight.empty(layout, META), empty)
    batch, tokens, heads = case.batch, case.tokens, layer.heads
    steps = Steps(
        Request("decoder_layers", META, case.dtype, size_class(batch * tokens)), card(target)
    )
    try:
        steps.require_kernels(layer)
    except NotFusable:
        return []
    keys, angles = empty(batch, heads.key_heads, CAPACITY, heads.size), empty(1, tokens, heads.size)
    position = empty(dtype=torch.int64) if case.cache == "static" else None
    cached = Cached(keys, keys, position, CAPACITY, 0, CAPACITY)
    mask = case.mask and empty(batch, 1, tokens, CAPACITY, dtype=case.mask)
    place, x = (
        Place.of(Positions(angles, angles, mask, False)),
        empty(batch, tokens, layer.output.shape[0]),
    )
    blocks = stages.Block(layer, layer.before_attention, False), stages.Block(layer, None, True)
    with compiling_for(target) as launches:
        hidden, _ = stages.enter(steps, blocks[0], None, x)
        for block in blocks:
            if case.cache == "quantized" and not block.is_last:
                (query,) = stages.before_attention(steps, block, hidden, x, cached, place)
                stages.after_attention(steps, block, hidden, query)
            else:
                stages.whole_layer(steps, block, hidden, x, cached, place)
    return launches
