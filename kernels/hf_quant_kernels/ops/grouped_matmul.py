"""The int8 grouped matmul, with the signature of MindSpeed's `npu_quant_gmm`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import require_choice, require_one_device, require_shape, require_tensors
from ..choose import find_kernel, require_backend
from ..formats.activations import LONGEST_INT32_SUM
from ..gates import GATE_NAMES, activate
from ..reference.grouped_matmul import group_ends
from .tracing import require_no_forward_mode

OUTPUT_DTYPES = (None, torch.bfloat16, torch.float16, torch.int8)
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
ENDS, COUNTS = 0, 1  # what `group_list` holds, by MindSpeed's `group_list_type`


class Operands(NamedTuple):
    """The tensors of one call, in the order that the ops and the kernels take them."""

    x: Tensor
    weight: Tensor
    scale: Tensor
    offset: Tensor | None
    per_token_scale: Tensor | None
    bias: Tensor | None
    group_list: Tensor | None

    def given(self) -> dict[str, Tensor]:
        named = zip(self._fields, self, strict=True)
        return {name: value for name, value in named if value is not None}


def _check_types(operands: Operands, output_dtype: torch.dtype | None) -> None:
    require_tensors(x=operands.x, weight=operands.weight, scale=operands.scale)
    require_tensors(**operands.given())
    require_choice("output_dtype", output_dtype, OUTPUT_DTYPES)


def _check(
    operands: Operands, output_dtype: torch.dtype | None, act_type: int, backend: str
) -> None:
    _check_types(operands, output_dtype)
    require_backend(backend)
    require_no_forward_mode()
    if not 0 <= act_type <= max(GATE_NAMES):
        raise ValueError(f"act_type must be 0 to {max(GATE_NAMES)}, got {act_type}.")
    x, weight, group_list = operands.x, operands.weight, operands.group_list
    if group_list is not None and group_list.dtype != torch.int64:
        raise TypeError(f"group_list must be int64, got {group_list.dtype}.")
    if x.dim() != 2 or weight.dim() != 3 or x.shape[1] != weight.shape[1]:
        raise ValueError(
            f"Expected x [M, K] and weight [E, K, N], got {tuple(x.shape)} and "
            f"{tuple(weight.shape)}."
        )
    groups, depth, columns = weight.shape
    if depth > LONGEST_INT32_SUM:
        raise ValueError(
            f"K can be {LONGEST_INT32_SUM} at most for sums to fit int32, got {depth}."
        )
    if group_list is None and groups != 1:
        raise ValueError(f"group_list is required for a weight of shape {tuple(weight.shape)}.")
    expected = {
        "x": (x.shape, (torch.int8,)),
        "weight": (weight.shape, (torch.int8,)),
        "scale": ((groups, columns), FLOAT_DTYPES),
        "offset": ((groups, columns), FLOAT_DTYPES),
        "per_token_scale": ((x.shape[0],), FLOAT_DTYPES),
        "bias": ((groups, columns), (torch.int32,)),
        "group_list": ((groups,), (torch.int64,)),
    }
    given = operands.given()
    for name, tensor in given.items():
        shape, dtypes = expected[name]
        require_choice(f"dtype of {name}", tensor.dtype, dtypes)
        require_shape(name, tensor, shape)
    require_one_device(**given)


def _is_cumulative(group_list_type: int | None, default: int) -> bool:
    kind = default if group_list_type is None else group_list_type
    if not ENDS <= kind <= COUNTS:  # A comparison also suits a symbolic integer.
        raise ValueError(f"group_list_type must be 0 (ends) or 1 (counts), got {kind}.")
    return kind == ENDS


def _check_group_list(values: list[int], cumulative: bool, rows: int) -> None:
    start = 0
    for group, value in enumerate(values):
        end = value if cumulative else start + value
        if not start <= end <= rows:
            raise ValueError(
                f"group_list[{group}] is {value}, so that group would run from row {start} to "
                f"{end} of {rows}. This call takes "
                f"{'ends that never decrease' if cumulative else 'counts that are not negative'}, "
                "within the rows of x."
            )
        start = end


def _group_list(operands: Operands) -> Tensor:
    if operands.group_list is None:
        return operands.x.new_full((1,), operands.x.shape[0], dtype=torch.int64)
    return operands.group_list.contiguous()


def _multiply(
    operands: Operands, cumulative: bool, dtype: torch.dtype, act_type: int, backend: str
) -> Tensor:
    x, weight, scale, offset, per_token_scale, bias, _ = operands
    group_list, rows = _group_list(operands), len(x)
    # Reading the list from a GPU would stall the device, so there the kernel clamps it instead.
    if group_list.is_cpu:
        _check_group_list(group_list.tolist(), cumulative, rows)
    if 0 in (rows, weight.shape[0], weight.shape[2]):
        return x.new_zeros(rows, weight.shape[2], dtype=dtype)
    if x.shape[1] == 0:
        # Kernels take no empty dimension, and the bias and the offset still apply.
        x, weight = x.new_zeros(rows, 1), weight.new_zeros(len(weight), 1, weight.shape[2])
    return find_kernel("quant_gmm", x.device, dtype, rows, None, backend)(
        x.contiguous(),
        weight,
        scale.contiguous(),
        None if offset is None else offset.float().contiguous(),
        None if per_token_scale is None else per_token_scale.float().contiguous(),
        None if bias is None else bias.contiguous(),
        group_list,
        cumulative,
        dtype,
        act_type,
    )


@torch.library.custom_op("hf_quant::_quant_gmm_sums", mutates_args=())
def _sums(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group_list: Tensor,
    cumulative: bool,
    backend: str,
) -> Tensor:
    """The unscaled sums as float32. The backward recomputes them to save memory."""
    ones = weight.new_ones(len(weight), weight.shape[2], dtype=torch.float32)
    operands = Operands(x, weight, ones, None, None, bias, group_list)
    return _multiply(operands, cumulative, torch.float32, 0, backend)


@_sums.register_fake
def _(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[2], dtype=torch.float32)


def _save_for_backward(
    ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Tensor
) -> None:
    *tensors, _, act_type = inputs
    ctx.act_type, ctx.backend = act_type or 0, keyword_only_inputs["backend"]
    ctx.group_list_type = keyword_only_inputs["group_list_type"]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor, cumulative: bool) -> tuple[Tensor | None, ...]:
    """The gradients of the floating operands: scale, offset and per_token_scale."""
    operands = Operands(*ctx.saved_tensors)
    x, group_list = operands.x, _group_list(operands)
    rows = x.shape[0]
    sums = _sums(x, operands.weight, operands.bias, group_list, cumulative, ctx.backend)
    ends = group_ends(group_list, cumulative, rows)
    groups = torch.searchsorted(ends, torch.arange(rows, device=x.device), right=True)

    def by_row(table: Tensor) -> Tensor:
        # Rows past the last group index one past the table.
        return torch.nn.functional.pad(table.float(), (0, 0, 0, 1))[groups]

    def scaled(floats: dict[str, Tensor]) -> Tensor:
        y = sums * by_row(floats["scale"])
        if "per_token_scale" in floats:
            y = y * floats["per_token_scale"].float()[:, None]
        if "offset" in floats:
            y = y + by_row(floats["offset"])
        return activate(y, ctx.act_type)

    floats = {name: each for name, each in operands.given().items() if each.is_floating_point()}
    (grads,) = torch.func.vjp(scaled, floats)[1](grad.float())
    return *(grads.get(name) for name in Operands._fields), None, None


def _declare(name: str, default_type: int) -> Callable[..., Tensor]:
    """Register `torch.ops.hf_quant.<name>`, and return the public function of that name."""

    # A custom op cannot have keyword-only tensors, so only the public function insists on keywords.
    @torch.library.custom_op(f"hf_quant::{name}", mutates_args=())
    def op(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        offset: Tensor | None = None,
        per_token_scale: Tensor | None = None,
        bias: Tensor | None = None,
        group_list: Tensor | None = None,
        output_dtype: torch.dtype | None = None,
        act_type: int | None = 0,
        *,
        group_list_type: int | None = default_type,
        backend: str = "auto",
    ) -> Tensor:
        operands = Operands(x, weight, scale, offset, per_token_scale, bias, group_list)
        _check(operands, output_dtype, act_type or 0, backend)
        cumulative = _is_cumulative(group_list_type, default_type)
        dtype = output_dtype or torch.bfloat16
        return _multiply(operands, cumulative, dtype, act_type or 0, backend)

    @op.register_fake
    def _(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        offset: Tensor | None = None,
        per_token_scale: Tensor | None = None,
        bias: Tensor | None = None,
        group_list: Tensor | None = None,
        output_dtype: torch.dtype | None = None,
        act_type: int | None = 0,
        *,
        group_list_type: int | None = default_type,
        backend: str = "auto",
    ) -> Tensor:
        operands = Operands(x, weight, scale, offset, per_token_scale, bias, group_list)
        _check(operands, output_dtype, act_type or 0, backend)
        _is_cumulative(group_list_type, default_type)
        return x.new_empty(x.shape[0], weight.shape[2], dtype=output_dtype or torch.bfloat16)

    op.register_autograd(
        lambda ctx, grad: _backward(ctx, grad, _is_cumulative(ctx.group_list_type, default_type)),
        setup_context=_save_for_backward,
    )

    def public(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        *,
        offset: Tensor | None = None,
        per_token_scale: Tensor | None = None,
        bias: Tensor | None = None,
        group_list: Tensor | None = None,
        output_dtype: torch.dtype | None = None,
        act_type: int | None = 0,
        group_list_type: int | None = default_type,
        backend: str = "auto",
    ) -> Tensor:
        operands = Operands(x, weight, scale, offset, per_token_scale, bias, group_list)
        _check_types(operands, output_dtype)
        return op(
            *operands, output_dtype, act_type, group_list_type=group_list_type, backend=backend
        )

    public.__name__ = public.__qualname__ = name
    public.__doc__ = f"""Multiply runs of rows of int8 x [M, K] by int8 weights [E, K, N].

    `group_list` (int64 [E]) holds the row where each run ends if `group_list_type` is 0, and the
    runs' sizes if it is 1. Here it defaults to {default_type}.
    Row m of run g gives `act(((x[m] @ weight[g] + bias[g]) * scale[g]) * per_token_scale[m] +
    offset[g])` as bfloat16 (the default), float16 or int8, and rows past the last run give zeros.
    `act_type` is 0 (none), 1 (ReLU), 2 (tanh GELU), 3 (erf GELU), 4 (fast GELU) or 5 (SiLU).
    """
    return public


quant_gmm = _declare("quant_gmm", ENDS)
quant_gmm_v2 = _declare("quant_gmm_v2", COUNTS)
npu_quant_gmm = _declare("npu_quant_gmm", ENDS)
npu_quant_gmm_v2 = _declare("npu_quant_gmm_v2", COUNTS)
