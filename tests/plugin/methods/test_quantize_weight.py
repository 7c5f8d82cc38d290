import pytest
import torch

from hf_quant.config.recipe import make_recipe
from hf_quant.methods import quantize_weight, require_finite
from hf_quant_kernels.formats import FAMILIES
from hf_quant_kernels.ops.decode import dequantize
from hf_quant_kernels.ops.microscaling import quant_dequant_mxfp6
from support.backends import DTYPES, relative_error
from support.vectors import load

METHODS = ["nearest", "search"]
# The relative error of rounding normal weights to each format, with a tenth to spare.
NOISE = {
    "int2": 0.5,
    "int3": 0.22,
    "int4": 0.1,
    "int5": 0.048,
    "int6": 0.024,
    "int8": 0.0078,
    "fp6_e3m2": 0.058,
    "fp6_e2m3": 0.032,
    "fp8_e4m3": 0.029,
    "mxfp4": 0.125,
    "mxfp6_e2m3": 0.031,
    "mxfp6_e3m2": 0.058,
    "nvfp4": 0.105,
}


def pack(weight, *arguments, **settings):
    recipe = make_recipe(*arguments, **settings)
    return quantize_weight("w", weight, recipe.layout(weight.shape, weight.dtype), recipe)


@pytest.mark.parametrize("weights", FAMILIES)
def test_search_beats_nearest_which_is_as_good_as_the_format(weights):
    weight = torch.randn(512, 320) * 0.05
    nearest, search = (
        relative_error(pack(weight, weights, method=each).decode(), weight) for each in METHODS
    )
    assert search <= nearest < NOISE[weights]
    assert search < nearest or weights == "mxfp6_e3m2"  # whose own rule picks the best scale


def test_nearest_is_min_max_rounding():
    weight = torch.randn(8, 128)
    groups = weight.view(8, 2, 64)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = (high - low) / 15
    packed = pack(weight, "int4", method="nearest")
    assert packed.column_scale is None
    assert torch.equal(packed.float_scales(), step.squeeze(-1).half().float())
    assert torch.equal(packed.float_zeros(), (-low / step).squeeze(-1).half().float())
    assert ((packed.decode().view_as(groups) - groups).abs() <= step * 0.501).all()


def test_the_column_scale_protects_small_columns():
    weight = torch.randn(256, 128) * torch.tensor([10.0, 1.0]).repeat(64)
    assert relative_error(pack(weight, "int4").decode()[:, 1::2], weight[:, 1::2]) < 0.1


@pytest.mark.parametrize("portable", [False, True])
def test_the_search_is_most_exact_on_heavy_tailed_columns(portable):
    weight = torch.randn(2048, 128)
    weight[:, 5::64] *= 0.6 + 2 * (torch.rand(2048, 2) < 0.05)
    errors = (pack(weight, "int4", portable=portable).decode() - weight).square().mean(0)
    assert errors[5::64].max() < 0.5 * errors.median()


@pytest.mark.parametrize("columns", [17, 96, 288, 576, 1000, 4304])
@pytest.mark.parametrize("group_size", [16, 128, -1])
@pytest.mark.parametrize(
    ("weights", "symmetric"), [("int4", False), ("int4", True), ("int8", False), ("int6", True)]
)
def test_any_width(weights, symmetric, group_size, columns):
    weight = torch.randn(2, 33, columns)
    decoded = pack(weight, weights, group_size, symmetric).decode()
    assert relative_error(decoded, weight) < 1.5 * NOISE[weights]
    assert relative_error(decoded[..., -8:], weight[..., -8:]) < 1.7 * NOISE[weights]


@pytest.mark.parametrize("weights", ["int4", "int8", "fp6_e2m3", "mxfp4", "nvfp4", "wf6af16"])
def test_strides_do_not_change_the_bytes(weights):
    whole = torch.randn(3, 200, 90).bfloat16()
    for view in (whole.mT, whole[:, ::2, 5:], whole[1].T):
        for ours, theirs in zip(
            pack(view, weights)[1:], pack(view.contiguous(), weights)[1:], strict=True
        ):
            assert ours is theirs is None or torch.equal(ours, theirs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", METHODS)
# NVFP4's rows share a scale, so test_e4m3_scales.py has other bounds for it.
@pytest.mark.parametrize("weights", [name for name in FAMILIES if name != "nvfp4"])
def test_degenerate_groups_stay_finite_and_close(weights, method, dtype):
    sizes = torch.tensor([0, 9, 1e-11, 6e4, -9, 65280])
    weight = sizes[:, None].expand(-1, 128).to(dtype)
    decoded = dequantize(pack(weight, weights, method=method), dtype)
    # An MX scale is a power of two, so a constant falls between two codes.
    torch.testing.assert_close(
        decoded, weight, rtol=0.15 if weights.startswith("mx") else 0.01, atol=0
    )


@pytest.mark.parametrize("weights", ["int2", "int4", "int8"])
def test_a_narrow_group_far_from_zero_keeps_its_place(weights):
    weight = 9 + torch.randn(64, 128) * torch.logspace(-3, 0, 64)[:, None]
    errors = [
        relative_error(pack(weight, weights, symmetric=False, method=each).decode(), weight)
        for each in METHODS
    ]
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize(
    ("size", "expected"), [(0.02, "float16"), (1e-7, "float32"), (1e30, "float32")]
)
def test_scales_widen_only_where_float16_fails(size, expected):
    weight = torch.randn(32, 128) * size
    for compact_scales, scale_dtype in ((False, expected), (True, "compact")):
        packed = pack(weight, "int4", compact_scales=compact_scales)
        assert packed.layout.format.scale_dtype == scale_dtype
        assert relative_error(packed.decode(), weight) < NOISE["int4"]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("weights", ["int4", "int3", "int8", "fp6_e2m3"])
def test_zero_and_constant_groups_among_random_ones(weights, portable, backend):
    weight = torch.randn(64, 128)
    weight[3, :64], weight[40, 64:] = 0, 3
    packed = pack(weight, weights, 64, portable=portable, backend=backend)
    decoded = packed.decode()
    assert not decoded[3, :64].any()
    # Divided by a column scale, the group is no longer constant, and is rounded like any other.
    bound = 1e-5 if packed.column_scale is None else NOISE[weights]
    assert relative_error(decoded[40, 64:], weight[40, 64:]) < bound


@pytest.mark.parametrize(
    ("dtype", "value", "advises"),
    [(torch.float16, 1e5, True), (torch.float16, torch.nan, False), (torch.float32, 1e39, False)],
)
def test_an_overflow_of_float16_is_named(dtype, value, advises):
    weight = torch.tensor([[1, value]], dtype=torch.float64).to(dtype)
    with pytest.raises(ValueError, match="Cannot quantize w: it holds NaN or inf") as error:
        require_finite("w", weight)
    assert ("cast to float16" in str(error.value)) == advises


@pytest.mark.parametrize("case", load("fp6_llm"), ids=lambda case: case["id"])
def test_wf6af16_matches_fp6_llm(case):
    packed = pack(case["weight"], "wf6af16")
    assert torch.equal(packed.values().flatten(1), case["values"].float())
    assert torch.equal(packed.float_scales().half(), case["scales"])
    # Where float16 cannot hold some row's scale we keep float32 ones, and FP6-LLM loses the row.
    if packed.layout.format.scale_dtype == "float16":
        assert torch.equal(dequantize(packed, torch.float16), case["dequant"])
    else:
        assert torch.equal(
            packed.values().flatten(1).half() * packed.float_scales().half(), case["dequant"]
        )


@pytest.mark.parametrize("element", ["fp6_e2m3", "fp6_e3m2"])
def test_nearest_mx_is_the_operators_rounding(element):
    weight = torch.randn(40, 100)
    assert torch.equal(
        pack(weight, f"mx{element}", method="nearest").decode(),
        quant_dequant_mxfp6(weight, element),
    )
