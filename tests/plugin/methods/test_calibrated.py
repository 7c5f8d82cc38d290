"""The solver: what it stores, what it gains, and statistics that it cannot use."""

import pytest
import torch

from hf_quant.config.recipe import make_recipe
from hf_quant.methods import calibrated, gptq, groupwise, quantize_weight
from hf_quant.methods.calibrated import Moments, calibrate_weight
from hf_quant.methods.stacked_grid import StackedGrid
from hf_quant_kernels.formats import nvfp4
from support.backends import relative_error


def inputs(columns, count=2000):
    return torch.randn(count, 8) @ torch.randn(8, columns) + 0.2 * torch.randn(count, columns)


def calibrate(weight, gram, weights="int4", **settings):
    """The result of calibration, and the search's weight that it started from."""
    recipe = make_recipe(weights, method="calibrated", **settings)
    searched = quantize_weight("w", weight, recipe.layout(weight.shape), recipe)
    grams = gram.expand(len(weight) if weight.dim() == 3 else 1, -1, -1)
    tokens = torch.full(grams.shape[:1], 2e3)
    result = calibrate_weight(
        weight, searched, recipe, lambda some: Moments(grams[some], tokens[some])
    )
    return result, searched


def awkward_weight(*shape):
    weight = torch.randn(shape)
    weight[..., 0, :] = 0
    weight[..., 1, :32] = 1 + weight[..., 1, :32].abs() / 8  # its best zero is far below 0
    weight[..., 2, :32] = -1 - weight[..., 2, :32].abs() / 8
    weight[..., 3, 32:64] /= 30
    weight[..., 4, :32] = 0.5
    return weight


@pytest.mark.parametrize(
    "entry", [torch.nan, torch.inf, 1e9], ids=["NaN", "infinite", "indefinite"]
)
def test_one_unusable_expert_leaves_the_others_calibrated(entry):
    weight, x = torch.randn(3, 48, 64), inputs(64)
    gram = (x.T @ x).repeat(3, 1, 1)
    gram[1, 0, 5] = gram[1, 5, 0] = entry
    result, searched = calibrate(weight, gram)
    ours, theirs = result.weight.decode(), searched.decode()
    assert (result.failures, result.unimproved) == ([1], []) and torch.equal(ours[1], theirs[1])
    for expert in (0, 2):
        errors = [
            relative_error(each[expert] @ x.T, weight[expert] @ x.T) for each in (ours, theirs)
        ]
        assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("shape", [(24, 200), (3, 24, 200)], ids=["matrix", "experts"])
@pytest.mark.parametrize(
    "settings",
    [
        *({"weights": f"int{bits}"} for bits in (2, 3, 4, 6)),
        {"group_size": 16, "compact_scales": True},
        {"group_size": 96, "compact_scales": True},
        {"weights": "int8", "symmetric": False, "compact_scales": True},
        {"compact_scales": False},
        {"portable": True},
        {"symmetric": True},
        {"weights": "int8"},
        {"weights": "fp6_e2m3"},
        {"weights": "mxfp4"},
        {"weights": "nvfp4"},
    ],
    ids=str,
)
def test_what_is_stored_is_exactly_what_was_solved(settings, shape, monkeypatch):
    pack, solved = StackedGrid.pack, []

    def watched(grid, values, layout):
        solved.append(grid.decode(values, layout.group_size).mT)
        return pack(grid, values, layout)

    monkeypatch.setattr(StackedGrid, "pack", watched)
    x = inputs(200)
    result, _ = calibrate(awkward_weight(*shape), x.T @ x, **settings)
    result.weight.check(torch.device("cpu"))
    assert not result.failures and not result.unimproved
    assert torch.equal(result.weight._replace(column_scale=None).decode(), solved[-1].view(shape))


@pytest.mark.parametrize("settings", [{}, {"compact_scales": False}, {"weights": "nvfp4"}], ids=str)
def test_no_pass_over_the_stored_numbers_raises_a_rows_loss(settings, monkeypatch):
    revisit, losses = gptq.revisit, []

    def watched(target, values, gram, grid, size, *rest):
        def loss():
            errors = (target - grid.decode(values, size)).double()
            return (gram.double() @ errors * errors).sum(1)

        before = loss()
        revisit(target, values, gram, grid, size, *rest)
        losses.append((before, loss()))

    monkeypatch.setattr(gptq, "revisit", watched)
    x = inputs(200)
    calibrate(awkward_weight(64, 200), x.T @ x, **settings)
    assert losses
    for before, after in losses:
        assert (after <= before * (1 + 1e-5)).all() and after.sum() < before.sum()


def test_nvfp4_rows_that_are_solved_apart_keep_their_matrix_scale(monkeypatch):
    monkeypatch.setattr(calibrated, "CPU_CHUNK", 4000)
    x = inputs(100)
    result, searched = calibrate(torch.randn(3, 50, 100), x.T @ x, "nvfp4")
    assert not result.failures and not result.unimproved
    assert torch.equal(*(nvfp4.split_scales(each.scales)[1] for each in (result.weight, searched)))


def test_a_group_that_tries_more_grids_loses_less(monkeypatch):
    weight, x, errors = torch.randn(256, 128), inputs(128), []
    for clips in (groupwise.CLIPS, groupwise.EXPERT_CLIPS, (0.25,)):
        monkeypatch.setattr(groupwise, "CLIPS", clips)
        decoded = calibrate(weight, x.T @ x)[0].weight.decode()
        errors.append(relative_error(decoded @ x.T, weight @ x.T))
    assert errors[0] < errors[1] < 0.95 * errors[2]


@pytest.mark.parametrize("settings", [{}, {"compact_scales": False}], ids=str)
def test_solving_in_pieces_loses_nothing(settings, monkeypatch):
    weight, x = torch.randn(3, 50, 100), inputs(100)
    whole = calibrate(weight, x.T @ x, **settings)[0].weight.decode()
    monkeypatch.setattr(calibrated, "CPU_CHUNK", 4000)
    monkeypatch.setattr(calibrated, "CPU_STACK", 30_000)
    pieces = calibrate(weight, x.T @ x, **settings)[0].weight.decode()
    errors = [relative_error(each @ x.T, weight @ x.T) for each in (pieces, whole)]
    assert errors[0] == pytest.approx(errors[1], rel=0.02)


def test_an_expert_that_the_search_holds_exactly_is_kept_and_named():
    weight, x = torch.randn(3, 48, 64), inputs(64)
    weight[1] = 0
    result, searched = calibrate(weight, x.T @ x)
    assert (result.failures, result.unimproved) == ([], [1])
    assert torch.equal(result.weight.qweight[1], searched.qweight[1])
    assert not torch.equal(result.weight.qweight[0], searched.qweight[0])
