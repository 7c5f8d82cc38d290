"""`backend=` decides which kernel runs the search, on every way to a model, and an export."""

import pytest
import torch

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant_kernels import Implementation, choose, register_implementation
from support.tiny import load, tiny_model

DATA = [{"input_ids": torch.arange(256).view(8, 32) % 100}]


class WithoutSearch(Implementation):
    """Like Triton, it multiplies but has no search."""

    name, rank = "without_search", 0

    def refusal(self, request):
        return "it has no search" if request.op == "fit_grids" else None

    def kernel(self, request):
        pytest.fail("quantizing without data runs no product")


@pytest.fixture
def searchers(monkeypatch):
    """The names of the backends whose search has run."""
    ran = set()

    def watch(implementation):
        find = implementation.kernel

        def kernel(request):
            found = find(request)

            def search(*arguments):
                ran.add(implementation.name)
                return found(*arguments)

            return search if request.op == "fit_grids" else found

        monkeypatch.setattr(implementation, "kernel", kernel)

    monkeypatch.setattr(choose, "_implementations", list(choose._implementations))
    register_implementation(WithoutSearch())
    for implementation in choose._implementations:
        watch(implementation)
    yield ran
    choose.forget_choices()


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("auto", "native"), ("native", "native"), ("torch", "torch"), ("without_search", "torch")],
)
def test_in_memory_and_on_load(backend, expected, searchers, llama):
    config = HfQuantConfig(backend=backend, embeddings="int8")
    hf_quant.quantize(load(llama), config)
    assert searchers == {expected}
    searchers.clear()
    load(llama, config)
    assert searchers == {expected}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_calibration_and_target_bits(backend, searchers):
    config = HfQuantConfig(method="calibrated", target_bits=4.5, dataset=DATA, backend=backend)
    hf_quant.quantize(tiny_model(num_hidden_layers=1), config)
    assert searchers == {backend}


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("auto", {"native"}), ("native", {"native"}), ("torch", {"torch"})],
)
def test_an_export_decodes_on_the_models_backend(backend, expected, llama, tmp_path):
    model = load(llama, HfQuantConfig(backend=backend))
    choose.forget_choices()
    hf_quant.export(model, tmp_path, to="float")
    assert {found.implementation.name for found in choose._found.values()} == expected
