"""What the plugin does on a GPU that is full, or that Triton cannot serve."""

import pytest
import torch

from hf_quant import HfQuantConfig, quantize, quantizer
from hf_quant.methods.search import Search


def test_a_weight_is_quantized_again_after_running_out_of_memory(monkeypatch):
    def packed():
        torch.manual_seed(0)
        return quantize(torch.nn.Sequential(torch.nn.Linear(64, 8)))[0].packed().decode()

    expected, fit = packed(), Search.fit

    def fail_once(*_):
        monkeypatch.setattr(Search, "fit", fit)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Search, "fit", fail_once)
    with pytest.warns(UserWarning, match="too little free memory"):
        assert torch.equal(packed(), expected)


@pytest.mark.parametrize(
    ("backend", "obstacle", "expected"),
    [("auto", None, True), ("auto", "no compiler", False), ("torch", None, False)],
)
def test_the_torch_backend_is_not_offered_for_cuda_graphs(backend, obstacle, expected, monkeypatch):
    plugin = quantizer.HfQuantQuantizer(HfQuantConfig(backend=backend), pre_quantized=False)
    monkeypatch.setattr(quantizer, "why_unavailable", lambda device: obstacle)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert plugin.is_compileable
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert plugin.is_compileable == expected
