"""The `torch` backend as a GPU's fallback, where waiting for the device is what costs most."""

import pytest
import torch

from hf_quant_kernels import Format, Layout
from hf_quant_kernels.reference import matmul
from hf_quant_kernels.selfcheck import sample_arguments, to_device
from support.backends import compact

FORMATS = [
    Format.of("int4", column_scale=True),
    Format.of("mxfp4"),
    compact(),
    Format.of("int8", activations="int8"),
]


@pytest.mark.parametrize("fmt", FORMATS[:3], ids=str)
def test_few_assignments_never_read_the_device(fmt):
    """Reading a meta tensor's values raises. The int8 product needs autocast, which meta lacks."""
    arguments = sample_arguments("experts", Layout(fmt, 7, 70, 8), torch.float32, 4)
    assert matmul.experts(*to_device(arguments, torch.device("meta"))).shape == (4, 7)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_row_by_row_gives_the_grouped_product(fmt):
    x, weight, _, bias = sample_arguments("experts", Layout(fmt, 7, 70, 8), torch.float32, 3)
    arguments = x, weight, torch.tensor([7, -1, 0, 7, 8, 1 << 40]), bias
    torch.testing.assert_close(matmul.experts_row_by_row(*arguments), matmul.experts(*arguments))
