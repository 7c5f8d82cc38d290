"""The processes that run the steps of benchmarks/gpu/run.py. These tests need no GPU."""

import importlib
from pathlib import Path

import pytest
import torch

from gpu import toy_steps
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
