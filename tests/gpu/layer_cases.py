"""Decoder layers with the shapes of real models, for compiling and for running on a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpu.steps import compact, searched
from hf_quant_kernels import Format, Layout, PackedWeight
from hf_quant_kernels.blocks import DecoderLayer, Heads, Mlp, Moe, Norm, Projection, Router, Scoring

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Shape(NamedTuple):
    width: int
    inner: int
    query_heads: int
    key_heads: int
    size: int
    gate: str = "silu"
    experts: int | None = None
    head_norm: str | None = None  # over each "head", or over "all"
    has_biases: bool = False
    has_after_norms: bool = False
    is_joined: bool = False  # one matrix holds q, k and v, and one both halves of the MLP
    soft_cap: float | None = None


SHAPES = {
    "Llama-3-8B": Shape(4096, 14336, 32, 8, 128),
    "Llama-3.2-1B": Shape(2048, 8192, 32, 8, 64),
    "Qwen3-30B-A3B": Shape(2048, 768, 32, 4, 128, experts=128, head_norm="head"),
    "Qwen2.5-7B": Shape(3584, 18944, 28, 4, 128, has_biases=True),
    "Gemma-2-9B": Shape(3584, 14336, 16, 8, 256, "gelu_tanh", has_after_norms=True, soft_cap=50.0),
    "Gemma-3-4B": Shape(2560, 10240, 8, 4, 256, "gelu_tanh", None, "head", has_after_norms=True),
    "Phi-3-mini": Shape(3072, 8192, 32, 32, 96, is_joined=True),
    "OLMo-2-7B": Shape(4096, 11008, 32, 32, 128, head_norm="all", has_after_norms=True),
}


class LayerCase(NamedTuple):
    model: str
    batch: int = 1
    tokens: int = 1
    cache: str = "growing"  # or "static", or "quantized"
    mask: torch.dtype | None = None
    dtype: torch.dtype = BF16
    format: Format = compact()

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"layers {self.model} {self.format} {dtype} {self.cache} {self.batch}x{self.tokens}"


LAYER_CASES = [
    LayerCase("Llama-3-8B"),
    LayerCase("Llama-3-8B", cache="static", mask=torch.bool),
    LayerCase("Llama-3-8B", 8, mask=torch.bool),
    LayerCase("Llama-3-8B", 2, 8, "quantized", torch.bool),
    LayerCase("Llama-3.2-1B", dtype=FP32),
    LayerCase("Llama-3.2-1B", 4, dtype=FP16, format=searched("int8")),
    LayerCase("Qwen3-30B-A3B"),
    LayerCase("Qwen3-30B-A3B", 16, mask=torch.bool),
    LayerCase("Qwen2.5-7B", 4, dtype=FP16),
    LayerCase("Qwen2.5-7B", format=searched("int6")),
    LayerCase("Gemma-2-9B", cache="static", mask=FP32),
    LayerCase("Gemma-3-4B", 1, 5, format=searched("int4")),
    LayerCase("Phi-3-mini", format=searched("fp6_e3m2")),
    LayerCase("OLMo-2-7B", 2, format=searched("mxfp4")),
    LayerCase("Llama-3-8B", 4, format=searched("nvfp4")),
    LayerCase("Qwen3-30B-A3B", format=searched("nvfp4")),
]


def layer_of(
    case: LayerCase, packed: Callable[[Layout], PackedWeight], floats: Callable[..., Tensor]
) -> DecoderLayer:
    """`floats(*shape)` gives numbers of about size 1."""
    shape = SHAPES[case.model]
    width, inner, query_heads, key_heads, size = shape[:5]
    queries, keys = query_heads * size, key_heads * size

    def matrix(rows: int, columns: int, experts: int | None = None) -> Projection:
        return Projection(packed(Layout(case.format, rows, columns, experts)))

    def norm(size: int) -> Norm:
        return Norm(floats(size) / 8, 1e-6, offset=1.0)

    qkv = [
        matrix(n, width)
        for n in ([queries + 2 * keys] if shape.is_joined else [queries, keys, keys])
    ]
    if shape.has_biases:
        qkv = [each._replace(bias=floats(each.shape[0])) for each in qkv]
    halves = [2 * inner] if shape.is_joined or shape.experts else [inner, inner]
    up = tuple(matrix(rows, width, shape.experts) for rows in halves)
    mlp: Mlp | Moe = Mlp(up, matrix(width, inner, shape.experts), shape.gate)
    if shape.experts:
        mlp = Moe(Router(Projection(floats(shape.experts, width) / width**0.5), 8, True), mlp)
    runs = {None: (), "head": (size, size), "all": (queries, keys)}[shape.head_norm]
    return DecoderLayer(
        norm(width),
        tuple(qkv),
        Heads(query_heads, key_heads, size, *map(norm, runs)),
        Scoring(size**-0.5, shape.soft_cap),
        matrix(width, queries),
        norm(width) if shape.has_after_norms else None,
        norm(width),
        mlp,
        norm(width) if shape.has_after_norms else None,
    )
