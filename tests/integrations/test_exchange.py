"""The gradient exchange. Whatever needs several ranks is in exchange_worker.py."""

import ast
import os
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from filelock import FileLock
from transformers import Trainer, TrainingArguments

from hf_quant_integrations.accelerate import GradientExchange, quantize_gradients
from hf_quant_integrations.accelerate.network import devices_per_node
from support.processes import run

WORKER = Path(__file__).with_name("exchange_worker.py")
SCENARIOS = [
    node.name
    for node in ast.parse(WORKER.read_text()).body
    if "scenario" in map(ast.unparse, getattr(node, "decorator_list", ()))
]


@pytest.fixture(scope="module")
def worker_output(tmp_path_factory):
    """The worker runs once, because starting ranks costs more than most of its scenarios."""
    root = tmp_path_factory.getbasetemp()
    # Under xdist, each process has its own folder within the run's. They share one result.
    log = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "exchange.log"
    with FileLock(log.with_suffix(".lock")):
        if not log.exists():
            log.write_text(
                run(
                    WORKER,
                    tmp_path_factory.mktemp("exchange"),
                    CUDA_VISIBLE_DEVICES="",
                    TRITON_INTERPRET="1",
                    OMP_NUM_THREADS="1",
                    GLOO_SOCKET_IFNAME="lo",
                )
            )
    output = log.read_text()
    print(output)  # It holds the figures in the manual.
    return output


@pytest.mark.parametrize("name", [*SCENARIOS, "one_rank_dies", "six_ranks"])
def test_several_ranks(name, worker_output):
    assert f"passed {name}" in worker_output.splitlines(), worker_output


@pytest.mark.parametrize(
    ("hosts", "devices"), [("aabb", 2), ("aaaa", 4), ("abab", 1), ("aaab", 1), ("aaabbbccc", 3)]
)
def test_nodes_are_runs_of_ranks_on_one_host(hosts, devices):
    assert devices_per_node(hosts) == devices


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 2},
        {"bits": 4.0},
        {"group_size": 32},
        {"group_size": 65},
        {"loco": 1},
        {"err_beta": 1},
        {"err_beta": float("nan")},
        {"reset_T": 0},
        {"devices_per_node": 0},
        {"devices_per_node": 2},
        {"backend": "nccl"},
    ],
    ids=str,
)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        GradientExchange(**settings)


def test_bad_arguments():
    model, exchange = torch.nn.Linear(2, 2), GradientExchange()
    for call, message in [
        (lambda: quantize_gradients(model), "need DistributedDataParallel"),
        (lambda: quantize_gradients("model"), "a model or a Trainer"),
        (lambda: quantize_gradients(model, 4), "must be an Accelerator"),
        (lambda: quantize_gradients(model, scaler=2.0), "GradScaler"),
        (lambda: quantize_gradients(model, process_group=None), "that of the DDP model"),
        (lambda: exchange.reduce_scatter([1.0], "x"), "must be a tensor"),
        (lambda: exchange.reduce_scatter(torch.ones(2).double(), "x"), "float64"),
        (lambda: exchange.reduce_scatter(torch.ones(2).to_sparse(), "x"), "sparse"),
        (lambda: exchange.reduce_scatter(torch.ones(2), 0), "name must be"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="not the state_dict"):
        exchange.load_state_dict(model.state_dict())


def test_a_rank_without_a_process_group_does_not_pass_for_the_only_one(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(RuntimeError, match="init_process_group"):
        GradientExchange()


def test_a_script_for_many_ranks_runs_in_one_process(tmp_path):
    accelerator, x = Accelerator(cpu=True), torch.randn(3, 5)
    try:
        model = accelerator.prepare(torch.nn.Linear(2, 2))
        exchange = quantize_gradients(model, accelerator, devices_per_node=8)
        assert torch.equal(exchange.reduce_scatter(x, "x"), x.flatten())
        trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True))
        assert quantize_gradients(trainer, devices_per_node=8).bytes_sent == 0
        with pytest.raises(ValueError, match="bits"):
            quantize_gradients(trainer, bits=3)
        with pytest.raises(TypeError, match="pass neither"):
            quantize_gradients(trainer, accelerator)
    finally:
        accelerator.state._reset_state(reset_partial_state=True)
