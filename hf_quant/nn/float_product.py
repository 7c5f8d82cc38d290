"""The kernels' `linear` and `experts` products, for a weight that is not packed."""

import torch
from torch import Tensor

from hf_quant_kernels.tiling import rows_by_expert


def float_product(
    x: Tensor,
    weight: Tensor,
    ids: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiply x by a matrix, or by those experts of a stack that ids [T] or [T, k] name.

    An id outside the stack gives zeros. The operands are first cast to `dtype`, if it is given. The
    result has the dtype of x.
    """
    if ids is None:
        own_bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(x.to(dtype), weight.to(dtype), own_bias).to(x.dtype)
    out = x.new_zeros(ids.numel(), weight.shape[1])
    for expert, rows in rows_by_expert(ids.flatten(), len(weight)):
        inputs, own_bias = x[rows // ids.shape[1:].numel()], None if bias is None else bias[expert]
        out[rows] = float_product(inputs, weight[expert], None, own_bias, dtype)
    return out.unflatten(0, ids.shape)
