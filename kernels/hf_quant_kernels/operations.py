"""The table of operations: everything that a backend can be asked to run.

The `torch` backend, the chooser and the first-use check all follow from it. To add an operation,
add a row here, and a kernel to each backend that should run it.

Kernels get their tensors checked, contiguous, not empty and on the request's device. A product has
the dtype of `x`, which is the request's; its bias may have another. Where a format has int8
activations the kernel quantizes them, but MX activations arrive already rounded.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from . import block_samples, samples
from .blocks import ClampedGate
from .gates import GATE_NAMES, GATES
from .implementation import Kernel
from .reference import (
    attention,
    blocks,
    fit,
    gradient_codec,
    grouped_matmul,
    matmul,
    microscaling,
    norms,
    rounding,
)


class Operation(NamedTuple):
    """One row of the table. Arguments may nest tensors in tuples, named tuples, lists and dicts,
    and a kernel may write into them; the first-use check compares what was written too."""

    name: str
    reference: Kernel  # plain PyTorch, which defines the signature and the result
    sample: Callable[..., samples.Arguments]  # from a `Sampler`, and optional keywords
    # Keywords for further samples, to reach code that the default sample does not.
    variants: tuple[Mapping[str, Any], ...] = ()
    # Whether only backends that list it in `Implementation.operations` are asked about it. Set this
    # on every new row: an older backend from another package cannot know to refuse it.
    opt_in: bool = False
    # The tokens, for each expert, that the CPU's first-use check tries; variants get the first. The
    # native products have separate code for one token, two, four, a few, and many.
    checked_tokens: tuple[int, ...] = (7, 1, 2, 3, 4, 140)


def _fused(name: str, reference: Kernel, *variants: Mapping[str, Any]) -> Operation:
    """The row of a fused operation. A user's first `generate` waits for its check, so that has only
    two small sizes. They reach both attention kernels, and the products of many tokens are checked
    as "linear" and "experts"."""
    sample = getattr(block_samples, name)
    return Operation(name, reference, sample, variants, opt_in=True, checked_tokens=(7, 18))


# In the signatures, N and K are the rows and columns of the request's layout, and E its experts.
_ROWS = (
    # (x [M, K], weight, bias [N] | None) -> [M, N]
    Operation("linear", matmul.linear, samples.linear),
    # As "linear", for a language model's head, which a backend may want to treat differently.
    Operation("head", matmul.linear, samples.linear),
    # (x [T, K], weight, expert_ids int64 [S], bias [E, N] | None) -> [S, N]
    # S is a multiple of T, and row s multiplies x[s // (S // T)] by expert expert_ids[s].
    # A row whose id lies outside 0..E-1 is zero.
    Operation("experts", matmul.experts, samples.experts),
    # (x [T, K], up, down, expert_ids int64 [T, k], routing [T, k], gate) -> [T, down's rows]
    # Both projections, the gate and the weighted sum. The request has up's layout.
    Operation(
        "experts_block",
        matmul.experts_block,
        samples.experts_block,
        variants=tuple({"gate": gate} for gate in GATES if gate != "silu"),
    ),
    # (grad [M, N], weight, expert_ids int64 [M] | None) -> [M, K]
    Operation("input_gradient", matmul.input_gradient, samples.input_gradient),
    # (ids int64 [M], weight, dtype) -> [M, K]
    Operation("embedding", matmul.embedding, samples.embedding),
    # (weight, dtype) -> layout.shape
    Operation("dequantize", matmul.dequantize, samples.dequantize),
    # Requests for the rest have no layout. Each reference's docstring gives its signature.
    Operation(
        "quant_gmm",
        grouped_matmul.quant_gmm,
        samples.quant_gmm,
        variants=(
            {"cumulative": False, "has_bias": True, "has_row_scale": False, "is_transposed": False},
            *({"act_type": act_type} for act_type in GATE_NAMES if act_type),
        ),
    ),
    Operation("mx_quant_dequant", microscaling.quant_dequant, samples.mx_quant_dequant),
    Operation("mx_dequant", microscaling.dequant, samples.mx_dequant),
    Operation("group_quantize", gradient_codec.quantize, samples.group_quantize),
    Operation("group_dequantize", gradient_codec.dequantize, samples.group_dequantize),
    Operation("group_reduce", gradient_codec.reduce, samples.group_reduce),
    Operation(
        "fit_grids",
        fit.fit_grids,
        samples.fit_grids,
        variants=({"whole_zeros": True}, {"symmetric": True}, {"weights": "fp6_e3m2"}),
    ),
    Operation(
        "round_columns",
        rounding.round_columns,
        samples.round_columns,
        variants=({"has_grid": False}, {"weights": "fp6_e2m3"}),
        opt_in=True,
    ),
    # The fused operations. blocks.py describes their arguments. The request's dtype is the model's,
    # and only the last axis of their keys, values, masks, cosines and sines need be contiguous.
    _fused("pre_norm", norms.pre_norm),
    _fused("post_norm", norms.post_norm),
    _fused("float_linear", blocks.float_linear),
    _fused("projections", blocks.projections),
    _fused("rotary_append", attention.rotary_append),
    _fused(
        "attention",
        attention.attention,
        {"mask": "boolean"},
        {"mask": "float", "soft_cap": 2.0, "has_sinks": True},
    ),
    _fused(
        "coded_attention",
        attention.coded_attention,
        {"bits": 8, "mask": "boolean"},
        {"mask": "float", "soft_cap": 2.0, "has_sinks": True},
    ),
    _fused("gated_mlp", blocks.gated_mlp, *({"gate": gate} for gate in GATES if gate != "silu")),
    _fused("moe_block", blocks.moe_block, {"uses_sigmoid": True, "gate": ClampedGate(1.702, 1.0)}),
    _fused("decoder_layers", blocks.decoder_layers),
    # The same with a `StaticSpan` for each layer. The host never reads their positions, so a call
    # is valid in a CUDA graph.
    _fused("static_layers", blocks.decoder_layers),
)
OPERATIONS = {operation.name: operation for operation in _ROWS}
