"""The default method is never clearly worse than plain rounding, whatever the weight."""

import pytest
import torch
from torch import nn

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.config.recipe import make_recipe
from hf_quant.methods import quantize_weight
from support.backends import relative_error

ROWS, COLUMNS = 64, 512


def pack(weight, *arguments, is_vocabulary=False, **settings):
    recipe = make_recipe(*arguments, **settings)._replace(is_vocabulary=is_vocabulary)
    return quantize_weight("w", weight, recipe.layout(weight.shape, weight.dtype), recipe)


def error(weight, *arguments, **settings):
    return relative_error(pack(weight, *arguments, **settings).decode(), weight.float())


def on_symmetric_grid(size, steps, bits=4):
    """Weights rounded to a grid on which a group's largest lies `steps` from 0."""
    groups = (torch.randn(ROWS, COLUMNS) * 0.02).view(-1, size)
    step = groups.abs().amax(1, True) / steps
    codes = (groups / step).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return (codes * step).view(ROWS, COLUMNS).bfloat16()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    ("weights", "settings"),
    [
        ("int2", {"group_size": 64}),
        ("int3", {"group_size": 128}),
        ("int4", {"group_size": 64}),
        ("int4", {"group_size": 32, "symmetric": True}),
        ("int6", {"group_size": 32}),
        ("int8", {}),
        ("fp6_e3m2", {}),
        ("fp8_e4m3", {}),
        ("mxfp4", {}),
    ],
)
def test_weights_on_the_grid_asked_for_stay_on_it(weights, settings, portable):
    settings = {**settings, "portable": portable}
    weight = pack(torch.randn(ROWS, COLUMNS), weights, method="nearest", **settings).decode()
    nearest = error(weight, weights, method="nearest", **settings)
    assert error(weight, weights, **settings) <= 1.5 * nearest + 1e-4


@pytest.mark.parametrize("size", [32, 128, COLUMNS])
@pytest.mark.parametrize("steps", [7, 7.5, 8])
def test_the_default_finds_the_grid_of_a_model_trained_for_four_bits(size, steps):
    weight = on_symmetric_grid(size, steps)
    packed = pack(weight, "int4")
    assert packed.layout.format.is_compact and (packed.float_column_scale() == 1).all()
    # What is left is the rounding of the weights to bfloat16, and of the scales to bytes.
    assert relative_error(packed.decode(), weight.float()) < 0.006


@pytest.mark.parametrize("symmetric", [False, True])
def test_ternary_weights_stay_ternary(symmetric):
    weight = torch.randint(-1, 2, (ROWS, COLUMNS)) / 64
    assert error(weight, "int2", symmetric=symmetric) < 0.004


def test_each_expert_is_checked_by_itself():
    ordinary = torch.randn(ROWS, COLUMNS) * torch.linspace(0.01, 0.04, COLUMNS)
    packed = pack(torch.stack([ordinary, on_symmetric_grid(32, 7).float()]), "int4")
    assert (packed.float_column_scale() == 1).all(1).tolist() == [False, True]


def test_a_few_rows_on_a_grid_do_not_decide_for_the_rest():
    weight = torch.randn(ROWS, COLUMNS) * torch.linspace(0.01, 0.04, COLUMNS)
    weight[::8] = on_symmetric_grid(32, 7)[::8]
    assert (pack(weight, "int4").float_column_scale() != 1).any()


def _with(weight, index, value):
    weight[index] = value
    return weight


ODD_WEIGHTS = {
    "positive": lambda x: x.abs() + 3,
    "heavy tails": lambda x: x / torch.randn_like(x),
    "sparse": lambda x: x * (torch.rand_like(x) < 0.02),
    "two of four": lambda x: x * torch.tensor([1.0, 0, 1, 0]).repeat(COLUMNS // 4),
    "identity": lambda x: torch.eye(ROWS, COLUMNS) + 1e-3 * x,
    "rank one": lambda x: x[:, :1] * x[:1],
    "signs": lambda x: x.sign(),
    "dead columns": lambda x: _with(x, (slice(None), slice(100, 400)), 1e-9),
    "dead rows": lambda x: _with(x, slice(5, None), 0),
    "constant columns": lambda x: _with(x, (slice(None), slice(None, None, 50)), 20),
    "uneven rows": lambda x: x * torch.logspace(-4, 2, ROWS)[:, None],
    "uneven columns": lambda x: x * torch.logspace(-4, 2, COLUMNS),
    "a huge weight": lambda x: _with(x, (3, 7), 1e4),
    "all zero": lambda x: 0 * x,
}


@pytest.mark.parametrize("is_vocabulary", [False, True])
@pytest.mark.parametrize("weights", ["int3", "int4", "int6", "int8", "fp8_e4m3"])
@pytest.mark.parametrize("kind", ODD_WEIGHTS)
def test_odd_weights(kind, weights, is_vocabulary):
    weight = ODD_WEIGHTS[kind](torch.randn(ROWS, COLUMNS))
    ours, nearest = (
        (pack(weight, weights, method=method, is_vocabulary=is_vocabulary).decode() - weight).norm()
        for method in ("search", "nearest")
    )
    # A row scale is a bfloat16, so an exact grid may be off by that type's precision.
    assert ours <= 1.5 * nearest + 2**-8 * weight.norm()


@pytest.mark.parametrize(
    ("size", "expected"), [(30, "compact"), (1e4, "float16"), (1e9, "float32")]
)
def test_scales_widen_only_where_one_weight_would_coarsen_its_row(size, expected):
    weight = _with(torch.randn(2048, COLUMNS), (3, 7), size)
    packed = pack(weight, "int4")
    assert (packed.layout.format.scale_dtype, packed.layout.group_size) == (expected, 32)
    assert relative_error(packed.decode()[3, 32:], weight[3, 32:]) < 0.1


def test_dead_columns_do_not_widen_the_scales():
    weight = torch.randn(ROWS, COLUMNS)
    weight[:, 100:400] *= 1e-6
    assert pack(weight, "int4").layout.format.is_compact


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_an_embedding_is_most_exact_where_all_tokens_agree(weights):
    table = torch.randn(2000, 256)
    table[:, 5::64] = 2 + 0.01 * table[:, 5::64]
    errors = {}
    for method in ("search", "nearest"):
        model = nn.Sequential(nn.Embedding.from_pretrained(table.clone()))
        hf_quant.quantize(model, HfQuantConfig(embeddings=weights, method=method))
        errors[method] = (model(torch.arange(2000)) - table)[:, 5::64].std(0).max()
    assert errors["search"] < 0.5 * errors["nearest"]


def test_a_grid_is_found_when_the_sampled_rows_are_zero():
    weight = on_symmetric_grid(32, 7)
    weight[::2] = 0
    assert error(weight, "int4") < 0.006
