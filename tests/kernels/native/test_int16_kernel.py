"""A bfloat16 model's products with integers and small floats, on 16-bit activations."""

import functools

import pytest
import torch

from hf_quant_kernels.blocks import Projection
from hf_quant_kernels.formats import Format, Layout
from hf_quant_kernels.samples import random_weight
from support.backends import compact, relative_error
from support.random_blocks import BUILDS

SEGMENT, COLUMNS, LEAST_AMX_TOKENS = 256, 600, 5
FORMATS = [
    Format.of(f"int{bits}", size, symmetric, column_scale=not symmetric)
    for bits in (2, 3, 4, 5, 6, 8)
    for size, symmetric in ((64, False), (16, True), (-1, True))
]
FORMATS += [compact("int3", 16), compact("int8", 96), compact()]
FORMATS += [
    Format.of(name) for name in ("mxfp4", "fp6_e3m2", "fp6_e2m3", "mxfp6_e3m2", "mxfp6_e2m3")
]
# The other builds do not have this kernel.
pytestmark = pytest.mark.parametrize(
    "isa", [isa for isa in BUILDS if isa.startswith(("amx", "avx"))]
)


def make(fmt, rows=50):
    return random_weight(Layout(fmt, rows, COLUMNS), torch.Generator().manual_seed(0))


@functools.cache
def most_tokens(isa, fmt):
    """How many tokens, up to 200, the build gives to this kernel. Only this kernel rounds away
    small activations that stand beside 2^17."""
    matrices, x = [Projection(make(fmt, 8))], torch.zeros(200, COLUMNS)
    x[:, 0], x[1:, 1:SEGMENT] = 2**17, 0.5
    for tokens in range(2, 201):
        out = BUILDS[isa].projections(x[:tokens], matrices, torch.bfloat16)
        if not torch.equal(out[0], out[-1]):
            assert tokens > 2, "the int16 kernel did not run"
            return tokens - 1
    return 200


def multiply(isa, x, weight, tokens=13, dtype=torch.bfloat16):
    """The results for float32 `x`, unrounded, from calls of `tokens` rows each."""
    parts = x.split(min(tokens, most_tokens(isa, weight.layout.format)))
    return torch.cat([BUILDS[isa].projections(each, [Projection(weight)], dtype) for each in parts])


def exact(x, weight):
    return x.double() @ weight.decode().double().T


def activations(outlier):
    x = torch.randn(200, COLUMNS)
    x[torch.arange(200), torch.randint(COLUMNS, (200,))] = outlier * (1 + torch.rand(200))
    return x


@pytest.mark.parametrize("outlier", [1, 1000])
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_it_adds_less_error_than_rounding_to_bfloat16_does(fmt, outlier, isa):
    """This holds over many tokens, where an outlier's weights are as large as the others."""
    x, weight = activations(outlier), make(fmt)
    expected = exact(x, weight)
    error = relative_error(multiply(isa, x, weight, 200), expected)
    # The lower bound shows that this kernel ran.
    assert 1e-5 < error < relative_error(exact(x.bfloat16(), weight), expected) / 3


@pytest.mark.parametrize("outlier", [30, 100, 1000])
def test_an_outlier_without_weights_costs_no_more_than_its_segments_step(outlier, isa):
    """This is the worst case: the outlier coarsens its segment, and adds nothing to the result.
    Beyond about 100 times the other activations, bfloat16 would be the more exact."""
    x, weight = torch.randn(200, COLUMNS), make(Format.of("int8", 64, True))
    x[:, 7], weight.qweight.view(torch.int8)[:, 7] = outlier, 0
    expected = exact(x, weight)
    bound = relative_error(exact(x.bfloat16(), weight), expected) * max(1, outlier / 200)
    assert relative_error(multiply(isa, x, weight, 200), expected) < bound


@pytest.mark.parametrize("fmt", FORMATS[::4], ids=str)
def test_a_result_does_not_depend_on_the_number_of_tokens(fmt, isa):
    """On AMX it changes once, as the matrix unit takes over and sums in another order."""
    x, weight, most = activations(1000), make(fmt, 5), most_tokens(isa, fmt)
    alone, together = (multiply(isa, x[:most], weight, tokens) for tokens in (1, most))
    uses_amx = isa == "amx" and fmt.group_size != 16 and not fmt.element.is_float
    assert torch.equal(alone, together) != uses_amx
    assert relative_error(alone, together) < 1e-6
    for tokens in range(2, most):
        expected = alone if tokens < LEAST_AMX_TOKENS else together
        assert torch.equal(multiply(isa, x[:tokens], weight, tokens), expected[:tokens])


def test_no_activation_moves_by_more_than_its_segments_largest_over_32639(isa):
    """32,639 is the most steps that two signed bytes hold."""
    identity = make(Format.of("int8", scale_dtype="float32"), COLUMNS)
    identity.qweight.view(torch.int8).zero_().fill_diagonal_(1)
    identity.scales.view(torch.float32).fill_(1)
    x = activations(1000) * torch.logspace(-30, 30, 200).unsqueeze(1)
    x[:2] = torch.tensor([[1 - 2**-24], [2**-24 - 1]])  # these round up to a power of two
    x[2:10] = torch.arange(32638, 32642, 0.5).unsqueeze(1)  # here the step doubles
    moved = multiply(isa, x, identity) - x
    for segment, change in zip(x.split(SEGMENT, 1), moved.split(SEGMENT, 1), strict=True):
        assert (change.abs().amax(1) <= segment.abs().amax(1) / 32639).all()


@pytest.mark.parametrize("weights", ["mxfp4", "fp6_e3m2", "fp6_e2m3"])
def test_every_small_float_is_decoded_exactly_in_every_place(weights, isa):
    weight = make(Format.of(weights), 1024)
    assert all(
        len(column.unique()) == len(weight.values().unique())
        for column in weight.values().flatten(1).T[:COLUMNS]
    )
    for tokens in (1, 5):
        assert torch.equal(multiply(isa, torch.eye(COLUMNS), weight, tokens), weight.decode().T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_models_keep_float32_products(dtype, isa):
    x, weight = activations(1000), make(FORMATS[6])
    assert relative_error(multiply(isa, x, weight, dtype=dtype), exact(x, weight)) < 1e-6


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_the_largest_codes_and_activations_overflow_no_integer(fmt, isa):
    weight = make(fmt, 4)
    weight.qweight[:2], weight.qweight[2:] = -1, -0x7F7F7F80  # every bit; each byte's top bit
    x = torch.tensor([[1 - 2**-24], [2**-24 - 1], [32639 / 32768], [-32639 / 32768]])
    x = x.repeat(2, COLUMNS)
    for tokens in (2, 8):
        assert relative_error(multiply(isa, x, weight, tokens), exact(x, weight)) < 2**-13


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_extreme_scales(weights, isa):
    """Sums are scaled by the weight's scale first. Weights above 2^100 may overflow there, which
    must show."""
    weight = make(Format.of(weights, 64, True, "float32"))
    largest_code = 1 << (weight.layout.format.element.bits - 1)
    for weight_power, x_power in (100, -100), (100, 10), (-115, 110), (-10, -100), (127, -100):
        weight.scales.view(torch.float32).fill_(2.0**weight_power / largest_code)
        x = torch.randn(5, COLUMNS) * 2.0**x_power
        out = multiply(isa, x, weight)
        if weight_power > 100:
            assert not out.isfinite().any()
        else:
            assert relative_error(out, exact(x, weight)) < 2**-13


def test_zero_and_non_finite_rows_keep_to_themselves(isa):
    x, weight = torch.randn(8, COLUMNS), make(Format.of("int4", column_scale=False))
    x[0], x[1, 5], x[2, -1], x[3, :SEGMENT] = 0, torch.nan, -torch.inf, 0
    x[7, 0] = torch.finfo(torch.float32).max  # it rounds to infinity
    out = multiply(isa, x, weight)
    assert not out[0].any()
    assert not out[[1, 2, 7]].isfinite().any()
    assert relative_error(out[3:7], exact(x[3:7], weight)) < 2**-13
