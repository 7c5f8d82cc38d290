"""The operators. Each cuts its flattened input into equal consecutive groups."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_quant_kernels.checks import require_one_device
from hf_quant_kernels.ops.gradient_codec import GradientCodec, Quantized

from .arguments import (
    FLOATS,
    QuantizationType,
    codec_for,
    error_rows,
    float_rows,
    group_size,
    packed_rows,
    require_counts,
    require_dtype,
    require_size,
)
from .rounding import round_asymmetric, round_symmetric

MOST_ROUNDING_BITS = 24  # float32 cannot hold wider integers exactly
Feedback = tuple[Tensor, float]  # `error_feedback` and `err_beta`


class Quantizer:
    """What DeepSpeed's `QuantizerBuilder().load()` returns; see docs/deepspeed.md.

    The `ds_*` operators round `vals` in place and return it. Those with `sr` round stochastically,
    drawing from PyTorch's generator for the device. The others return int8 data and float32
    parameters, or decode them.
    """

    Symmetric = QuantizationType.Symmetric
    Asymmetric = QuantizationType.Asymmetric

    @staticmethod
    def ds_quantize_fp16(vals: Tensor, groups: int, bits: int) -> Tensor:
        return _round_in_place(round_symmetric, torch.float16, vals, groups, bits)

    @staticmethod
    def ds_quantize_fp32(vals: Tensor, groups: int, bits: int) -> Tensor:
        return _round_in_place(round_symmetric, torch.float32, vals, groups, bits)

    @staticmethod
    def ds_quantize_asym_fp16(vals: Tensor, groups: int, bits: int) -> Tensor:
        return _round_in_place(round_asymmetric, torch.float16, vals, groups, bits)

    @staticmethod
    def ds_quantize_asym_fp32(vals: Tensor, groups: int, bits: int) -> Tensor:
        return _round_in_place(round_asymmetric, torch.float32, vals, groups, bits)

    @staticmethod
    def ds_sr_quantize_fp16(vals: Tensor, groups: int, bits: int) -> Tensor:
        return _round_in_place(round_symmetric, torch.float16, vals, groups, bits, stochastic=True)

    @staticmethod
    def ds_sr_quantize_fp32(vals: Tensor, groups: int, bits: int) -> Tensor:
        return _round_in_place(round_symmetric, torch.float32, vals, groups, bits, stochastic=True)

    @staticmethod
    def ds_sr_quantize_asym_fp16(vals: Tensor, groups: int, bits: int) -> Tensor:
        return _round_in_place(round_asymmetric, torch.float16, vals, groups, bits, stochastic=True)

    @staticmethod
    def ds_sr_quantize_asym_fp32(vals: Tensor, groups: int, bits: int) -> Tensor:
        return _round_in_place(round_asymmetric, torch.float32, vals, groups, bits, stochastic=True)

    @staticmethod
    def quantize(
        input_vals: Tensor, groups: int, num_bits: int, quant_type: int, *, backend: str = "auto"
    ) -> tuple[Tensor, Tensor]:
        """The data keeps the input's shape, with the last dimension halved at 4 bits."""
        codec = codec_for(num_bits, quant_type, backend)
        require_dtype("input_vals", input_vals, *FLOATS)
        rows, shape = float_rows("input_vals", input_vals, groups, num_bits), input_vals.shape
        if num_bits == 4 and shape[-1] % 2:
            raise ValueError(
                f"At 4 bits the last dimension of input_vals must be even, got {tuple(shape)}."
            )
        codes, params, _ = codec.quantize(rows)
        return codes.view(shape if num_bits == 8 else (*shape[:-1], -1)), params

    @staticmethod
    def dequantize(
        quantized_data: Tensor,
        params: Tensor,
        groups: int,
        num_bits: int,
        quant_type: int,
        *,
        backend: str = "auto",
    ) -> Tensor:
        """Decode to float16."""
        codec = codec_for(num_bits, quant_type, backend)
        return _dequantize(codec, quantized_data, params, groups, torch.float16)

    @staticmethod
    def dequantize_fp32(
        quantized_data: Tensor,
        params: Tensor,
        groups: int,
        num_bits: int,
        quant_type: int,
        *,
        backend: str = "auto",
    ) -> Tensor:
        codec = codec_for(num_bits, quant_type, backend)
        return _dequantize(codec, quantized_data, params, groups, torch.float32)

    @staticmethod
    def dequantize_int4_to_half_experimental(
        data_in: Tensor,
        scale_buffer: Tensor,
        min_val_buffer: Tensor,
        num_group: int,
        group_size: int,
    ) -> Tensor:
        """Decode unsigned codes, high nibble first, as `code / scale + min` in float16."""
        return _decode_unsigned(4, data_in, scale_buffer, min_val_buffer, num_group, group_size)

    @staticmethod
    def dequantize_int8_to_half_experimental(
        data_in: Tensor,
        scale_buffer: Tensor,
        min_val_buffer: Tensor,
        num_group: int,
        group_size: int,
    ) -> Tensor:
        return _decode_unsigned(8, data_in, scale_buffer, min_val_buffer, num_group, group_size)

    @staticmethod
    def swizzle_quant(
        input_vals: Tensor,
        groups: int,
        num_bits: int,
        quant_type: int,
        pipeline_size: int,
        nodes: int,
        devices_per_node: int,
        *,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor]:
        """Reorder groups from [node, device, pipeline, :] to [pipeline, device, node, :], and
        quantize them."""
        codec = codec_for(num_bits, quant_type, backend)
        return _swizzle(codec, input_vals, None, groups, pipeline_size, nodes, devices_per_node)

    @staticmethod
    def loco_swizzle_quant(
        input_vals: Tensor,
        error_feedback: Tensor,
        err_beta: float,
        groups: int,
        num_bits: int,
        quant_type: int,
        pipeline_size: int,
        nodes: int,
        devices_per_node: int,
        *,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor]:
        """`swizzle_quant` that first adds `error_feedback`, and then updates it in place.

        The errors are in the output's order.
        """
        codec, feedback = codec_for(num_bits, quant_type, backend), (error_feedback, err_beta)
        return _swizzle(codec, input_vals, feedback, groups, pipeline_size, nodes, devices_per_node)

    @staticmethod
    def quantized_reduction(
        input_vals: Tensor,
        input_scales: Tensor,
        in_groups: int,
        out_groups: int,
        num_bits: int,
        quant_type: int,
        devices_per_node: int,
        *,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor]:
        """Decode, add `devices_per_node` consecutive pieces in float16, and quantize the sum."""
        codec = codec_for(num_bits, quant_type, backend)
        return _reduce(
            codec, input_vals, input_scales, None, in_groups, out_groups, devices_per_node
        )

    @staticmethod
    def loco_quantized_reduction(
        input_vals: Tensor,
        input_scales: Tensor,
        error_feedback: Tensor,
        err_beta: float,
        in_groups: int,
        out_groups: int,
        num_bits: int,
        quant_type: int,
        devices_per_node: int,
        *,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor]:
        """`quantized_reduction` that adds `error_feedback` to the sum, and updates it in place."""
        codec, feedback = codec_for(num_bits, quant_type, backend), (error_feedback, err_beta)
        return _reduce(
            codec, input_vals, input_scales, feedback, in_groups, out_groups, devices_per_node
        )


def _round_in_place(
    rounding: Callable[[Tensor, int, Tensor | None], Tensor],
    dtype: torch.dtype,
    vals: Tensor,
    groups: int,
    bits: int,
    stochastic: bool = False,
) -> Tensor:
    require_dtype("vals", vals, dtype)
    require_counts(bits=bits)
    if bits > MOST_ROUNDING_BITS:
        raise ValueError(f"bits must be {MOST_ROUNDING_BITS} at most, got {bits}.")
    rows = float_rows("vals", vals.detach(), groups).float()
    noise = torch.rand(rows.shape, dtype=rows.dtype, device=rows.device) if stochastic else None
    vals.detach().copy_(rounding(rows, bits, noise).reshape(vals.shape))
    return vals


def _dequantize(
    codec: GradientCodec, data: Tensor, params: Tensor, groups: int, dtype: torch.dtype
) -> Tensor:
    require_counts(groups=groups)
    values = codec.dequantize(
        *packed_rows(codec, groups, quantized_data=data, params=params), dtype
    )
    return values.view(data.shape if codec.bits == 8 else (*data.shape[:-1], -1))


def _decode_unsigned(
    bits: int, data: Tensor, scale: Tensor, low: Tensor, groups: int, size: int
) -> Tensor:
    require_counts(num_group=groups, group_size=size)
    require_dtype("data_in", data, torch.uint8)
    for name, tensor in (("scale_buffer", scale), ("min_val_buffer", low)):
        require_dtype(name, tensor, torch.float16)
        require_size(name, tensor, groups)
    require_one_device(data_in=data, scale_buffer=scale, min_val_buffer=low)
    if data.numel() * 8 != groups * size * bits:
        raise ValueError(
            f"data_in holds {data.numel() * 8 // bits} values, not {groups} groups of {size}."
        )
    codes = torch.stack((data >> 4, data & 15), -1) if bits == 4 else data
    levels = codes.reshape(groups, size).half()
    return levels / scale.detach().reshape(groups, 1) + low.detach().reshape(groups, 1)


def _swizzle(
    codec: GradientCodec,
    x: Tensor,
    feedback: Feedback | None,
    groups: int,
    stages: int,
    nodes: int,
    devices: int,
) -> tuple[Tensor, Tensor]:
    require_dtype("input_vals", x, *(FLOATS if feedback is None else (torch.float16,)))
    require_counts(pipeline_size=stages, nodes=nodes, devices_per_node=devices)
    rows = float_rows("input_vals", x, groups, codec.bits)
    if groups % (stages * nodes * devices):
        raise ValueError(
            f"pipeline_size * nodes * devices_per_node is {stages * nodes * devices}, which does "
            f"not divide {groups} groups."
        )
    order = torch.arange(groups, device=x.device).view(nodes, devices, stages, -1)
    order = order.permute(2, 1, 0, 3).flatten()
    if feedback is None:
        return _finish(codec.quantize(rows, order))
    error = error_rows(*feedback, x, groups, rows.shape[1])
    return _finish(codec.quantize(rows, order, error, feedback[1]), feedback[0])


def _reduce(
    codec: GradientCodec,
    data: Tensor,
    params: Tensor,
    feedback: Feedback | None,
    in_groups: int,
    out_groups: int,
    pieces: int,
) -> tuple[Tensor, Tensor]:
    require_counts(in_groups=in_groups, out_groups=out_groups, devices_per_node=pieces)
    if in_groups % pieces:
        raise ValueError(f"devices_per_node={pieces} does not divide in_groups={in_groups}.")
    packed = packed_rows(codec, in_groups, input_vals=data, input_scales=params)
    size = group_size("the sum", data.numel() * 8 // (codec.bits * pieces), out_groups, codec.bits)
    if feedback is None:
        return _finish(codec.reduce(*packed, pieces, out_groups, torch.float16))
    error = error_rows(*feedback, data, out_groups, size)
    total = codec.reduce(*packed, pieces, out_groups, torch.float16, error, feedback[1])
    return _finish(total, feedback[0])


def _finish(result: Quantized, error_feedback: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Store the new error in the caller's buffer, and return flat codes with their parameters."""
    if error_feedback is not None and result.error is not None:
        error_feedback.detach().copy_(result.error.view(error_feedback.shape))
    return result.codes.view(-1), result.params
