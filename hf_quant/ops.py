"""Quantization operators. Each is also registered as `torch.ops.hf_quant.<name>`."""

from hf_quant_kernels.ops.given_scale import quantize_affine, quantize_symmetric
from hf_quant_kernels.ops.grouped_matmul import (
    npu_quant_gmm,
    npu_quant_gmm_v2,
    quant_gmm,
    quant_gmm_v2,
)
from hf_quant_kernels.ops.microscaling import (
    dequant_mxfp4,
    dequant_mxfp6,
    quant_dequant_mxfp4,
    quant_dequant_mxfp6,
)

__all__ = [
    "dequant_mxfp4",
    "dequant_mxfp6",
    "npu_quant_gmm",
    "npu_quant_gmm_v2",
    "quant_dequant_mxfp4",
    "quant_dequant_mxfp6",
    "quant_gmm",
    "quant_gmm_v2",
    "quantize_affine",
    "quantize_symmetric",
]
