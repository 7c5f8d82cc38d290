"""Placement and waits, on devices that are only simulated."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.calibration.statistics import LinearStatistics
from hf_quant_kernels import Format, Layout
from hf_quant_kernels import triton as backend
from hf_quant_kernels.implementation import Fault
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.ops.product import linear
from hf_quant_kernels.selfcheck import sample_arguments, to_device
from support.backends import compact, needs_triton, relative_error
from support.simulated_devices import simulated_devices
from support.simulated_triton import interpret_launches, use_references
from support.tiny import tiny_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu uses the real one")

GPU = torch.device("cuda:0")
TOKENS = torch.arange(256).view(8, 32) % 100
SMALL = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "head_dim": 8}
CALLS = {"linear": linear, "experts_block": experts_block}


@pytest.fixture
def gpus(monkeypatch):
    with simulated_devices(monkeypatch) as devices:
        yield devices


def arguments_for(op, fmt, rows):
    layout = Layout(fmt, 16, 64, 4 if op == "experts_block" else None)
    return to_device(sample_arguments(op, layout, torch.bfloat16, rows), GPU)


def test_the_simulation_notices_mixed_devices_and_waits(gpus):
    x = torch.ones(2, device=GPU)
    for elsewhere in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="got tensors on"):
            x + torch.ones(2, device=elsewhere)
    assert (x * 2)[:1].device == GPU and not gpus.waits
    _ = float(x[0]), x[x > 0], x.tolist(), x.cpu()
    assert len(gpus.waits) == 4


@needs_triton
@pytest.mark.parametrize(
    ("op", "rows", "kernels"),
    [
        ("linear", 1, ["one_row"]),
        ("linear", 16, ["few_rows"]),
    ],
)
def test_a_product_launches_only_its_kernels_and_never_waits(op, rows, kernels, gpus, monkeypatch):
    interpret_launches(monkeypatch, gpus)
    arguments = arguments_for(op, compact(), rows)
    gpus.launches.clear(), gpus.waits.clear()
    assert CALLS[op](*arguments).device == GPU
    launches = [name for name in gpus.launches if not name.startswith("resize_")]
    assert (launches, gpus.waits) == ([f"triton {name}" for name in kernels], [])


@pytest.mark.parametrize("fmt", [compact(), Format.of("fp6_e3m2")], ids=str)
@pytest.mark.parametrize(("op", "rows"), [("linear", 3), *(("experts_block", m) for m in (2, 32))])
def test_the_fallback_says_why_and_never_waits(op, rows, fmt, gpus, monkeypatch):
    monkeypatch.setattr(backend, "why_unavailable", lambda *_: Fault("there is no compiler"))
    arguments = arguments_for(op, fmt, rows)
    gpus.waits.clear()
    with pytest.warns(UserWarning, match="'torch' backend.*there is no compiler"):
        assert CALLS[op](*arguments).device == GPU
    assert not gpus.waits


@pytest.mark.parametrize(("method", "places"), [("search", (0, 1)), ("calibrated", (1, "cpu"))])
@pytest.mark.filterwarnings("ignore:hf_quant. calibration could not improve")
def test_a_model_loads_and_runs_across_devices(method, places, tmp_path, monkeypatch):
    tiny_model("qwen3_moe", num_hidden_layers=2, num_experts=3, **SMALL).save_pretrained(tmp_path)
    data = {"dataset": [{"input_ids": TOKENS}]} if method == "calibrated" else {}
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm"], 0)
    device_map |= {"lm_head": 0} | {f"model.layers.{i}": each for i, each in enumerate(places)}

    def load(device_map):
        config = HfQuantConfig(method=method, **data)
        # On a GPU, Transformers would fetch kernels from the Hub.
        return AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map=device_map, use_kernels=False
        )

    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits
        error_on_cpu = relative_error(load("cpu")(TOKENS).logits, expected)
    with simulated_devices(monkeypatch, lists_operators=False) as gpus, torch.no_grad():
        use_references(monkeypatch, gpus)
        model = load(device_map)
        assert model.model.layers[0].self_attn.q_proj.qweight.device.index == places[0]
        assert ("triton round_columns" in gpus.launches) == (method == "calibrated")
        logits = model(TOKENS.to(GPU)).logits
        assert {"triton linear", "triton experts_block"} <= set(gpus.launches)
        assert relative_error(logits, expected) < 1.5 * error_on_cpu


@pytest.mark.filterwarnings("ignore:hf_quant")
def test_calibration_puts_no_float64_on_mps(monkeypatch):
    model = tiny_model(num_hidden_layers=1, **SMALL)
    with simulated_devices(monkeypatch, "mps", lists_operators=False):
        x = torch.ones(3, 8, device="mps")
        with pytest.raises(TypeError, match="no float64"):
            x.double()
        statistics = LinearStatistics(8, x.device)
        statistics.add(x, None, x[:, 0])
        assert statistics.moments(slice(None)).tokens.tolist() == [1]
        config = HfQuantConfig(method="calibrated", dataset=[{"input_ids": TOKENS}])
        hf_quant.quantize(model.to("mps"), config)
        assert model.model.layers[0].mlp.up_proj.qweight.device.type == "mps"
