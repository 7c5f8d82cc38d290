"""The processes that run the steps of benchmarks/gpu/run.py. These tests need no GPU."""

import importlib
from pathlib import Path

import pytest
import torch

from gpu import toy_steps
from gpu.cache_checks import cache_steps
from gpu.kernel_checks import kernel_steps
from gpu.model_checks import model_steps
from gpu.shapes import REAL_SHAPES
from gpu.steps import Machine


@pytest.mark.skipif(not Path("/proc").exists(), reason="reads the state of a process from /proc")
def test_a_dead_worker_fails_one_step_and_timed_steps_run_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "gpu")
    run_steps = importlib.import_module("workers").run_steps
    steps = [
        ("timed", toy_steps.timed, tmp_path),
        ("dies", toy_steps.dies),
        ("raises", toy_steps.raises),
        ("waits", toy_steps.waits, tmp_path),
    ]
    results = dict(run_steps(steps, Machine(torch.device("cpu"), True), 2, 600))
    statuses = {name: result["status"] for name, result in results.items()}
    assert statuses == {"timed": "passed", "dies": "failed", "raises": "failed", "waits": "passed"}
    assert "a wrong result" in results["raises"]["reason"]
    assert results["timed"]["other_is_paused"]


def test_what_users_ask_first_starts_first(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "gpu")
    machine = Machine(torch.device("cuda:0"), tiny=False)
    speeds = importlib.import_module("generation").generation_steps(machine, 0)
    steps = [*kernel_steps(machine), *cache_steps(machine), *model_steps(machine), *speeds]
    names = [step[0] for step in importlib.import_module("order").in_order(steps)]
    real = [name for name in names if any(model in name for model in REAL_SHAPES)]
    assert names[: len(real)] == real and all(name.endswith("eager") for name in real[:4])
    later = [name.split()[-1] for name in names[len(real) :]]
    assert later[:4] == ["calibrated", "calibrated", "LoRA", "LoRA"]
    assert names[len(real) + 4] == next(cache_steps(machine))[0]
