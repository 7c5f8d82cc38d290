"""Tuning, with a stand-in for the GPU's clock."""

import itertools

import pytest
import torch

from hf_quant_kernels import Layout
from hf_quant_kernels.implementation import Fault
from hf_quant_kernels.selfcheck import sample_arguments
from hf_quant_kernels.triton import guard, operations, tiles, tuning
from support.backends import on
from support.triton_calls import DEVICE, INT4, W8A8, assert_matches, request_for

REQUEST = request_for("linear", Layout(INT4, 6, 64), rows=4)
TABLE = tiles.plan_for(REQUEST, tiles.card_of(DEVICE))
PLANS = tuning.candidates(REQUEST, TABLE)


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """Each candidate is faster than the one before."""
    times, clock = [], itertools.count(100, -1)

    def measure(call, device):
        times.append(next(clock))
        return times[-1]

    monkeypatch.setenv("HF_QUANT_TUNE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "measure", measure)
    monkeypatch.setattr(tuning, "_tuned", {})
    return times


def test_tuning_is_opt_in(timed, monkeypatch):
    monkeypatch.delenv("HF_QUANT_TUNE")
    assert tuning.best_plan(REQUEST) == TABLE
    assert not timed


def test_the_fastest_is_kept_on_disk(timed, tmp_path):
    assert tuning.best_plan(REQUEST) == PLANS[-1] != TABLE
    tuning._tuned.clear()
    assert tuning.best_plan(REQUEST) == PLANS[-1]
    assert len(timed) == len(PLANS)
    (file,) = (tmp_path / "hf_quant" / "tiles").iterdir()
    file.write_text('{"kernel": "many_rows", "rows": 3')
    tuning._tuned.clear()
    assert tuning.best_plan(REQUEST) == PLANS[-1]
    assert len(timed) == 2 * len(PLANS)


def test_a_faulty_candidate_cannot_win(timed, monkeypatch):
    monkeypatch.setattr(guard, "fault", lambda _, plan, __: plan == PLANS[-1] and Fault("wrong"))
    assert tuning.best_plan(REQUEST) == PLANS[-2]


def test_nothing_is_timed_during_a_capture(timed, monkeypatch):
    monkeypatch.setattr(guard, "is_capturing", lambda device: True)
    assert tuning.best_plan(REQUEST) == TABLE
    assert not timed
    assert not tuning._tuned


@pytest.mark.parametrize(
    ("rows", "kernels"), [(1, {"one_row", "few_rows", "many_rows"}), (8, {"few_rows", "many_rows"})]
)
def test_few_rows_are_tried_on_each_kernel_that_can_run_them(rows, kernels):
    request = request_for("linear", REQUEST.layout, torch.bfloat16, rows)
    arguments = sample_arguments("linear", request.layout, torch.bfloat16, rows)
    plans = tuning.candidates(request, tiles.plan_for(request, tiles.card_of(DEVICE)))
    assert {plan.kernel for plan in plans} == kernels
    for plan in plans:
        actual = operations.build(request, plan)(*on("triton", arguments))
        assert_matches("linear", actual, arguments)


@pytest.mark.parametrize(
    ("op", "fmt", "rows"), [("linear", INT4, 1), ("linear", INT4, 64), ("experts", W8A8, 2)]
)
def test_every_candidate_is_right(op, fmt, rows):
    layout = Layout(fmt, 6, 64, 2 if op == "experts" else None)
    request = request_for(op, layout, rows=rows)
    arguments = sample_arguments(op, layout, torch.float32, rows)
    for plan in tuning.candidates(request, tiles.plan_for(request, tiles.card_of(DEVICE))):
        kernel = operations.build(request, plan)
        assert_matches(op, kernel(*(on("triton", each) for each in arguments)), arguments)
    assert kernel(*tuning._full_arguments(request)).shape == (rows, 6)
