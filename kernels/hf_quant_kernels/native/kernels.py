"""The kernels, as calls into the native library. The operators have checked every size."""

import torch
from torch import Tensor

from ..formats import Format, PackedWeight
from ..reference import matmul
from .blocks import NativeBlockKernels
from .calls import (
    FLOAT_TYPES,
    TYPES,
    address,
    check,
    experts_block_call,
    product_call,
    threads,
    weight_fields,
)
from .interface import CGridSearch, CGroupedMatmul, CWeight


def _readable(tensor: Tensor) -> Tensor:
    """The tensor in a dtype that the library can read."""
    return tensor if tensor.dtype in FLOAT_TYPES else tensor.float()


class NativeKernels(NativeBlockKernels):
    """The kernels of one build of the library. Each method runs the operation of its name."""

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        return self.experts(x, weight, None, bias)

    head = linear

    def experts(
        self, x: Tensor, weight: PackedWeight, expert_ids: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        assignments = len(x if expert_ids is None else expert_ids)
        bias = None if bias is None else _readable(bias)
        out = x.new_empty((assignments, weight.layout.rows))
        bias_dtype = x.dtype if bias is None else bias.dtype
        call = product_call(self._library, x.dtype, bias_dtype, assignments, assignments // len(x))
        call(weight_fields(weight), *map(address, (x, bias, expert_ids, out)))
        return out

    def experts_block(
        self,
        x: Tensor,
        up: PackedWeight,
        down: PackedWeight,
        expert_ids: Tensor,
        routing: Tensor,
        gate: str,
    ) -> Tensor:
        routing = _readable(routing)
        out = x.new_empty((len(x), down.layout.rows))
        tokens, top_k = expert_ids.shape
        call = experts_block_call(self._library, x.dtype, routing.dtype, tokens, top_k, gate)
        call(weight_fields(up), weight_fields(down), *map(address, (x, routing, expert_ids, out)))
        return out

    def embedding(self, ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        out = weight.qweight.new_empty((len(ids), weight.layout.columns), dtype=dtype)
        return self.decode_into(out, weight, ids)

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        return self.decode_into(weight.qweight.new_empty(weight.layout.shape, dtype=dtype), weight)

    def decode_into(self, out: Tensor, weight: PackedWeight, ids: Tensor | None = None) -> Tensor:
        """Fill the contiguous `out` with the rows that `ids` name, or else with the first rows."""
        rows = out.shape[:-1].numel()
        check(
            self._library.hfq_decode(
                CWeight(*weight_fields(weight)),
                address(ids),
                rows,
                out.data_ptr(),
                TYPES[out.dtype],
                threads(),
            )
        )
        return out

    def input_gradient(self, grad: Tensor, weight: PackedWeight, ids: Tensor | None) -> Tensor:
        return matmul.input_gradient(grad, weight, ids, decode=self.dequantize)

    def quant_gmm(
        self,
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
        experts, columns, rows = weight.shape
        out = x.new_empty((len(x), rows), dtype=output_dtype)
        tensors = (x, weight, scale.float(), offset, per_token_scale, bias, group_list, out)
        sizes = (len(x), columns, rows, experts, *weight.stride())
        problem = CGroupedMatmul(
            *map(address, tensors), *sizes, cumulative, TYPES[output_dtype], act_type
        )
        check(self._library.hfq_grouped_matmul(problem, threads()))
        return out

    def fit_grids(
        self,
        groups: Tensor,
        importance: Tensor,
        fmt: Format,
        starts: tuple[tuple[float, float], ...],
        rounds: int,
        whole_zeros: bool,
    ) -> tuple[Tensor, Tensor]:
        element = fmt.element
        groups, importance = groups.contiguous(), importance.expand(groups.shape[1:]).contiguous()
        factors = groups.new_tensor(starts)
        scales, offsets = groups.new_empty(2, *groups.shape[:2])
        problem = CGridSearch(
            *map(address, (groups, importance, factors, scales, offsets)),
            *groups.shape,
            *fmt.value_range,
            2.0 ** (1 - element.exponent_bias) if element.is_float else 0,
            element.mantissa_bits if element.is_float else -1,
            len(starts),
            rounds,
            whole_zeros,
        )
        check(self._library.hfq_fit_grids(problem, threads()))
        return scales, offsets
