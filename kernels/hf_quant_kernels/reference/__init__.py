"""Plain PyTorch on any device: the definition that the other backends are tested against."""

from ..implementation import Implementation, Kernel, Request
from . import fit, gradient_codec, grouped_matmul, matmul, microscaling

KERNELS: dict[str, Kernel] = {
    "linear": matmul.linear,
    "head": matmul.linear,
    "experts": matmul.experts,
    "experts_block": matmul.experts_block,
    "input_gradient": matmul.input_gradient,
    "embedding": matmul.embedding,
    "dequantize": matmul.dequantize,
    "quant_gmm": grouped_matmul.quant_gmm,
    "mx_quant_dequant": microscaling.quant_dequant,
    "mx_dequant": microscaling.dequant,
    "group_quantize": gradient_codec.quantize,
    "group_dequantize": gradient_codec.dequantize,
    "group_reduce": gradient_codec.reduce,
    "fit_grids": fit.fit_grids,
}


class TorchImplementation(Implementation):
    name = "torch"
    rank = 100

    def refusal(self, request: Request) -> str | None:
        return None if request.op in KERNELS else f"it has no {request.op} kernel"

    def kernel(self, request: Request) -> Kernel:
        return KERNELS[request.op]
