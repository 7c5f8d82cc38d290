"""Launching the gradient codec's kernels, whose signatures are the reference's."""

import torch
import triton.language as tl
from torch import Tensor

from ..formats.gradient_codec import param_count, reach
from ..implementation import Kernel, Request
from .device.gradient_codec import dequantize_groups, quantize_groups
from .gradient_codec_variants import CodecSettings
from .launch import Launcher, ceil_div, float_bits
from .tiles import Card

TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def build_groups(request: Request, settings: CodecSettings, card: Card) -> Kernel:
    bits, mode = settings.bits, settings.mode
    rows, columns = settings.tile
    # Without a limit, ptxas spills a few of this variant's registers to fit more warps.
    needs_limit = settings.is_regrouped and settings.size % 32 and card.family != "amd"
    launch = Launcher(
        dequantize_groups if request.op == "group_dequantize" else quantize_groups,
        request.device,
        warps=2 if card.family == "amd" else 4,  # 128 threads
        registers=255 if needs_limit else None,
        fuse=False,
        DTYPE=TYPES[request.dtype],
        BITS=bits,
        CENTERED=mode == "asymmetric",
        REACH=reach(bits, mode),
        REGROUPED=settings.is_regrouped,
        LONG=settings.size > columns,
        ROWS=rows,
        COLUMNS=columns,
    )

    def encode(
        sources: tuple[Tensor, Tensor | None, Tensor | None],
        pieces: int,
        groups: int,
        size: int,
        error: Tensor | None,
        beta: float,
    ) -> list[Tensor]:
        x, width = sources[0], size * bits // 8
        codes = x.new_empty((groups, width), dtype=torch.int8)
        params = x.new_empty((groups, param_count(mode)), dtype=torch.float32)
        next_error = None if error is None else torch.empty_like(error)
        beta_bits, x_groups = float_bits(beta), len(x) // pieces
        launch(
            (ceil_div(groups, rows), 1),
            *(*sources, error, codes, params, next_error, beta_bits, groups, size, width),
            *(x_groups, groups * size // x_groups, pieces, ceil_div(size, columns)),
        )
        return [codes, params] if next_error is None else [codes, params, next_error]

    def quantize(
        x: Tensor, order: Tensor | None, error: Tensor | None, beta: float, *_: object
    ) -> list[Tensor]:
        groups = len(x if order is None else order)
        return encode((x, None, order), 1, groups, x.shape[1], error, beta)

    def reduce(
        codes: Tensor,
        params: Tensor,
        pieces: int,
        groups: int,
        dtype: torch.dtype,
        error: Tensor | None,
        beta: float,
        *_: object,
    ) -> list[Tensor]:
        size = codes.numel() * 8 // (bits * pieces * groups)
        return encode((codes, params, None), pieces, groups, size, error, beta)

    def dequantize(codes: Tensor, params: Tensor, dtype: torch.dtype, *_: object) -> Tensor:
        groups, width = codes.shape
        size = width * 8 // bits
        out, tiles = codes.new_empty((groups, size), dtype=dtype), ceil_div(size, columns)
        launch((ceil_div(groups, rows) * tiles, 1), codes, params, out, groups, size, width, tiles)
        return out

    kernels: dict[str, Kernel] = {
        "group_quantize": quantize,
        "group_dequantize": dequantize,
        "group_reduce": reduce,
    }
    return kernels[request.op]
