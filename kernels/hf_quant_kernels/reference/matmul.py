"""Products with packed weights, decoded a tile at a time so that no whole float copy exists."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..formats import PackedWeight
from ..formats.activations import quantize_rows
from ..gates import GATES
from ..tiling import row_slices, rows_by_expert
from .integer import integer_product

# With more token-expert pairs, the products that `experts_by_mask` wastes would rival the decoding.
MOST_MASKED_ROWS = 256


def row_tiles(weight: PackedWeight) -> Iterator[tuple[slice, PackedWeight]]:
    layout = weight.layout
    for rows in row_slices(layout.rows, layout.padded_columns, weight.qweight.device):
        yield rows, weight.select_rows(rows)


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape[0], weight.layout.rows)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    quantized = _int8_input(x, weight) if weight.layout.format.activations == "int8" else None
    for rows, tile in row_tiles(weight):
        if quantized:
            product = _int8_product(*quantized, tile)
        else:
            product = wide @ tile.decode().to(wide.dtype).T
        out[:, rows] = product if bias is None else product + bias[rows]
    return out


def _int8_input(x: Tensor, weight: PackedWeight) -> tuple[Tensor, Tensor]:
    column_scale = weight.float_column_scale()
    codes, scale = quantize_rows(x.float() if column_scale is None else x.float() * column_scale)
    padding = weight.layout.padded_columns - weight.layout.columns
    return torch.nn.functional.pad(codes, (0, padding)), scale


def _int8_product(codes: Tensor, token_scale: Tensor, weight: PackedWeight) -> Tensor:
    values, scales, zeros = weight.values(), weight.float_scales(), weight.float_zeros()
    total = token_scale.new_zeros(len(codes), weight.layout.rows)
    for group, inputs in enumerate(codes.split(weight.layout.group_size, -1)):
        product = integer_product(inputs, values[:, group].T).float()
        if zeros is not None:
            product -= inputs.sum(-1, keepdim=True) * zeros[:, group]
        total += product * scales[:, group]
    return total * token_scale[:, None]


def experts(x: Tensor, weight: PackedWeight, expert_ids: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_cpu and len(expert_ids) <= len(weight.qweight):
        return experts_row_by_row(x, weight, expert_ids, bias)
    if not x.is_cpu and len(expert_ids) <= MOST_MASKED_ROWS:
        return experts_by_mask(x, weight, expert_ids, bias)
    out = x.new_zeros(len(expert_ids), weight.layout.rows)
    repeat = len(expert_ids) // len(x)
    for expert, rows in rows_by_expert(expert_ids, len(weight.qweight)):
        expert_bias = None if bias is None else bias[expert]
        out[rows] = linear(x[rows // repeat], weight.expert(expert), expert_bias)
    return out


def experts_row_by_row(
    x: Tensor, weight: PackedWeight, expert_ids: Tensor, bias: Tensor | None
) -> Tensor:
    """`experts` for few rows. The host never reads an id, so it never waits for the device."""
    known_ids, repeat = expert_ids.clamp(0, len(weight.qweight) - 1), len(expert_ids) // len(x)
    layout = replace(weight.layout, experts=None)

    def product(row: int) -> Tensor:
        def select(stack: Tensor) -> Tensor:
            return stack.index_select(0, known_ids[row : row + 1])[0]

        own_bias = None if bias is None else select(bias)
        return linear(x[row // repeat, None], weight.map(select, layout), own_bias)

    out = torch.cat([product(row) for row in range(len(expert_ids))])
    return out.masked_fill_((known_ids != expert_ids).unsqueeze(-1), 0)


def experts_by_mask(
    x: Tensor, weight: PackedWeight, expert_ids: Tensor, bias: Tensor | None
) -> Tensor:
    """`experts` for more rows than experts, again without a wait. Nearly every expert must then be
    decoded anyway, so each multiplies all the tokens, and a row keeps its own expert's result."""
    out = x.new_zeros(len(x), len(expert_ids) // len(x), weight.layout.rows)
    ids = expert_ids.view(len(x), -1, 1)
    for expert in range(len(weight.qweight)):
        product = linear(x, weight.expert(expert), None if bias is None else bias[expert])
        out = torch.where(ids == expert, product.unsqueeze(1), out)
    return out.flatten(0, 1)


def experts_block(
    x: Tensor, up: PackedWeight, down: PackedWeight, expert_ids: Tensor, routing: Tensor, gate: str
) -> Tensor:
    """Sum `routing * down(gate(g) * u)` over each token's experts. `g, u` are up's two halves."""
    ids, wide = expert_ids.flatten(), x.to(torch.promote_types(x.dtype, torch.float32))
    gates, values = experts(wide, up, ids, None).chunk(2, -1)
    rows = experts(GATES[gate].function(gates) * values, down, ids, None)
    return (rows.view(*routing.shape, -1) * routing.unsqueeze(-1)).sum(1).to(x.dtype)


def embedding(ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    return dequantize(weight.select_rows(ids), dtype)


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """The weight in `dtype`. A value beyond that dtype's range becomes its largest finite one."""
    out = torch.empty(weight.layout.shape, dtype=dtype, device=weight.qweight.device)
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    for expert, matrix in enumerate(out.view(-1, *out.shape[-2:])):
        packed = weight if weight.layout.experts is None else weight.expert(expert)
        for rows, tile in row_tiles(packed):
            matrix[rows] = tile.decode().clamp_(-largest, largest)
    return out


def input_gradient(
    grad: Tensor,
    weight: PackedWeight,
    expert_ids: Tensor | None,
    decode: Callable[[PackedWeight, torch.dtype], Tensor] = dequantize,
) -> Tensor:
    """`grad @ weight`. The weight is decoded again, so the forward pass keeps no copy."""
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    total = wide.new_zeros(len(grad), weight.layout.columns)
    if expert_ids is None:
        for rows, tile in row_tiles(weight):
            total.addmm_(wide[:, rows], decode(tile, wide.dtype))
    else:
        for expert, tokens in rows_by_expert(expert_ids, len(weight.qweight)):
            total[tokens] = input_gradient(wide[tokens], weight.expert(expert), None, decode)
    return total.to(grad.dtype)
