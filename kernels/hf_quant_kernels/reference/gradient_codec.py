"""The gradient codec: quantizing groups, decoding them, and summing them. Each row is one group."""

import struct

import torch
from torch import Tensor

from ..formats.gradient_codec import SMALLEST_RADIUS, reach


def quantize(
    x: Tensor, order: Tensor | None, error: Tensor | None, beta: float, bits: int, mode: str
) -> list[Tensor]:
    """Quantize rows `order` of x, or all its rows, to `[int8 codes, float32 parameters]`.

    If `error` is given, it is added to the rows first, and the list ends with the error to feed
    back next time: `beta * error + (1 - beta) * (what the rounding lost)`.
    A group that is not finite gets NaN parameters, zero codes and a zero error.
    """
    values = (x if order is None else x.index_select(0, order)).float()
    if error is not None:
        values = (values + error).to(x.dtype).float()
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    if mode == "asymmetric":  # halved first, so that no finite range overflows
        radius, center = high * 0.5 - low * 0.5, high * 0.5 + low * 0.5
    else:
        radius, center = torch.maximum(high, -low), None
    # Divide two tensors: `number / tensor` multiplies by the reciprocal, which rounds twice.
    gain = torch.full_like(radius, reach(bits, mode)) / radius
    broken = ~radius.isfinite()
    gain.masked_fill_(radius < SMALLEST_RADIUS, 1).masked_fill_(broken, torch.nan)
    params, top = gain.reciprocal(), 1 << bits - 1
    if center is not None:
        params = torch.cat((params, center.masked_fill_(broken, torch.nan)), 1)
    levels = (values if center is None else values - center) * gain
    levels.round_().clamp_(-top, top - 1).nan_to_num_(0)
    codes = levels.to(torch.int8)
    if bits == 4:
        codes = codes[:, ::2] << 4 | codes[:, 1::2] & 15
    if error is None:
        return [codes, params]
    (beta,) = struct.unpack("f", struct.pack("f", beta))  # a kernel gets it as a float32
    lost = values.sub_(_scale(levels, params).to(x.dtype)).mul_(1 - beta)
    return [codes, params, lost.add_(error.float() * beta).nan_to_num_(0, 0, 0).to(error.dtype)]


def dequantize(codes: Tensor, params: Tensor, dtype: torch.dtype, bits: int, mode: str) -> Tensor:
    """Decode what `quantize` returned, to `dtype` [groups, size]."""
    if bits == 4:
        codes = torch.stack((codes >> 4, codes << 4 >> 4), 2).flatten(1)
    return _scale(codes.float(), params).to(dtype)


def reduce(
    codes: Tensor,
    params: Tensor,
    pieces: int,
    groups: int,
    dtype: torch.dtype,
    error: Tensor | None,
    beta: float,
    bits: int,
    mode: str,
) -> list[Tensor]:
    """Decode the codes, cut them into `pieces` equal consecutive parts, and add those in order and
    in `dtype`. Then `quantize` the sum as `groups` rows."""
    total, *others = dequantize(codes, params, dtype, bits, mode).view(pieces, groups, -1)
    for piece in others:
        total += piece
    return quantize(total, None, error, beta, bits, mode)


def _scale(levels: Tensor, params: Tensor) -> Tensor:
    levels.mul_(params[:, :1])
    return levels.add_(params[:, 1:]) if params.shape[1] == 2 else levels
