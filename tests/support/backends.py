"""The backends that tests run on, and the comparisons that they share."""

import importlib.util

import pytest
import torch

from hf_quant_kernels import Format, selfcheck
from hf_quant_kernels.formats import nvfp4
from hf_quant_kernels.formats.microscaling import encode_e8m0
from hf_quant_kernels.formats.weight import as_bytes

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

# A backend that is asked for by name runs or raises, so a pass shows that it ran.
BACKENDS = ["torch", "native", pytest.param("triton", marks=needs_triton)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def compact(weights="int4", group_size=32, column_scale=True, activations=None):
    """A format with compact scales. Without arguments it is the one that int4 gets by default."""
    return Format.of(weights, group_size, False, "compact", column_scale, activations)


def equal_scales(layout, scale):
    """The `scales` tensor of a family's default format, with this power of two in every group."""
    scales = torch.full((*layout.shape[:-1], layout.groups), float(scale))
    if layout.format.is_nvfp4:
        fours = torch.full_like(scales, 4).to(torch.float8_e4m3fn).view(torch.uint8)
        return nvfp4.join_scales(fours, scales[..., :1] / 4)
    return encode_e8m0(scales) if layout.format.is_mx else as_bytes(scales.half())


def device_of(backend):
    return torch.device("cuda:0" if backend == "triton" and torch.cuda.is_available() else "cpu")


def on(backend, argument):
    """A tensor or a packed weight, on the device where `backend` runs."""
    return selfcheck.to_device(argument, device_of(backend))


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def tolerance(dtype):
    """For one product: float32 sums, or a 16-bit dtype's rounding of its operands and result."""
    return 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
