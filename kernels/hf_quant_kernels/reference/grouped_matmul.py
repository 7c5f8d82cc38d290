"""The int8 grouped matmul: consecutive runs of rows, each against its own weight."""

import torch
from torch import Tensor

from ..gates import activate
from .integer import integer_product


def group_ends(group_list: Tensor, cumulative: bool, rows: int) -> Tensor:
    """Where each group ends. Whatever the list holds, these never decrease and lie in 0..rows."""
    clamped = group_list.clamp(0, rows)
    return clamped.cummax(0).values if cumulative else clamped.cumsum(0).clamp_(max=rows)


def quant_gmm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    per_token_scale: Tensor | None,
    bias: Tensor | None,
    group_list: Tensor,
    cumulative: bool,
    output_dtype: torch.dtype,
    act_type: int,
) -> Tensor:
    """`act((x @ weight[g] + bias[g]) * scale[g] * per_token_scale + offset[g])` for each group g.

    x is int8 [M, K] and weight int8 [E, K, N], of any strides. `group_list` arrives unchecked and
    means what `group_ends` makes of it. Rows past the last group are zero.
    """
    out = x.new_zeros(len(x), weight.shape[2], dtype=output_dtype)
    ends = group_ends(group_list, cumulative, len(x)).tolist()
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if start == end:
            continue
        sums = integer_product(x[start:end], weight[group]).int()
        if bias is not None:
            sums += bias[group]
        y = sums.float() * scale[group].float()
        if per_token_scale is not None:
            y *= per_token_scale[start:end, None]
        if offset is not None:
            y += offset[group]
        y = activate(y, act_type)
        if output_dtype == torch.int8:
            y = y.nan_to_num_(0).round_().clamp_(-128, 127)
        out[start:end] = y
    return out
