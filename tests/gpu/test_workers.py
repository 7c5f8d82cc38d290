"""The processes that run the steps of benchmarks/gpu/run.py. These tests need no GPU."""

import importlib
from pathlib import Path

import torch

from gpu import toy_steps
from gpu.steps import Machine


def test_a_dead_worker_fails_one_step_and_timed_steps_run_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "gpu")
    run_steps, log = importlib.import_module("workers").run_steps, tmp_path / "log"
    steps = [
        ("timed", toy_steps.timed, log),
        ("dies", toy_steps.dies),
        ("raises", toy_steps.raises),
        ("plain", toy_steps.plain, log),
    ]
    results = dict(run_steps(steps, Machine(torch.device("cpu"), True), 2, 600))
    statuses = {name: result["status"] for name, result in results.items()}
    assert statuses == {"timed": "passed", "dies": "failed", "raises": "failed", "plain": "passed"}
    assert "a wrong result" in results["raises"]["reason"]
    assert log.read_text().split() == ["plain", "timed"]
