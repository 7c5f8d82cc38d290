"""How the methods fill NVFP4."""

import pytest
import torch

from hf_quant.config.recipe import make_recipe
from hf_quant.methods import quantize_weight
from hf_quant_kernels.formats import nvfp4
from hf_quant_kernels.ops.decode import dequantize
from support.backends import DTYPES, relative_error

every_method = pytest.mark.parametrize("method", ["nearest", "search"])


def pack(weight, method, **settings):
    recipe = make_recipe("nvfp4", method=method, **settings)
    return quantize_weight("w", weight, recipe.layout(weight.shape, weight.dtype), recipe)


def test_nearest_is_the_rounding_of_compressed_tensors():
    quantization = pytest.importorskip("compressed_tensors.quantization")
    arguments = quantization.preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
    weight = torch.randn(96, 160) * torch.logspace(-5, 0, 96)[:, None]  # down to subnormal bytes
    inverse = quantization.utils.generate_gparam(*weight.aminmax())
    extremes = weight.view(96, 10, 16).aminmax(dim=-1)
    scales, zeros = quantization.utils.calculate_qparams(*extremes, arguments, inverse)
    with torch.compiler.set_stance("force_eager"):
        expected = quantization.fake_quantize(
            weight, scales, zeros, arguments, global_scale=inverse
        )
    packed = pack(weight, "nearest")
    assert torch.equal(
        nvfp4.split_scales(packed.scales)[0].view(torch.float8_e4m3fn).float(), scales
    )
    # It divides by the reciprocal of our row scale, which changes the last bits.
    torch.testing.assert_close(packed.decode(), expected, rtol=2**-21, atol=0)


@every_method
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("columns", [5, 16, 100])
def test_each_matrix_has_one_scale_at_any_width(columns, portable, method):
    weight = torch.randn(3, 40, columns) * torch.tensor([1e-30, 1, 1e30])[:, None, None]
    packed = pack(weight, method, portable=portable)
    assert str(packed.layout.format) == "nvfp4 g16"
    scale_bytes, row_scale = nvfp4.split_scales(packed.scales)
    expected = weight.abs().amax((1, 2), keepdim=True) / (6 * 448)
    expected = 1 / (1 / expected) if portable else expected
    assert torch.equal(row_scale, expected.expand_as(row_scale))
    assert scale_bytes.max() <= nvfp4.LARGEST_BYTE
    assert max(map(relative_error, packed.decode(), weight)) < 0.11


def test_a_portable_scale_comes_back_from_its_reciprocal():
    weight = torch.randn(64, 2, 16, generator=torch.Generator().manual_seed(0))
    plain, portable = (
        nvfp4.split_scales(pack(weight, "nearest", portable=each).scales)[1]
        for each in (False, True)
    )
    assert torch.equal(1 / (1 / portable), portable) and not torch.equal(1 / (1 / plain), plain)


def test_the_search_finds_a_weight_that_is_nvfp4_already():
    weight = pack(torch.randn(64, 128), "nearest").decode()
    assert relative_error(pack(weight, "search").decode(), weight) < 1e-6


@every_method
@pytest.mark.parametrize("dtype", DTYPES)
def test_degenerate_groups_are_as_close_as_their_bytes_allow(method, dtype):
    weight = torch.tensor([0, 9, 1e-11, 6e4, -9, 65280, 0.5])[:, None].expand(-1, 128).to(dtype)
    decoded = dequantize(pack(weight, method), dtype)
    # A byte is within a sixteenth of its aim or, if subnormal, within 2**-10 of the largest's 448.
    errors, sizes = (decoded.float() - weight).abs(), weight.float().abs()
    assert (errors <= (sizes / 16).clamp(min=65280 / 448 * 2**-10)).all()
    assert not decoded[0].any() and not pack(weight * 0, method).decode().any()


@every_method
def test_the_largest_float32_stays_finite(method):
    weight = torch.rand(8, 32) * torch.finfo(torch.float32).max
    weight[0, 0] = torch.finfo(torch.float32).max
    assert relative_error(pack(weight, method).decode(), weight) < 0.11
