"""`quantize`: what it accepts, and that it changes a model wholly or not at all."""

import linecache
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.nn.snapshot import Snapshot
from support.backends import relative_error
from support.tiny import logits, packed_entries, quantized, same_tensors, tiny_model

PACKAGE = str(Path(hf_quant.__file__).parent / "_")[:-1]


def test_any_module_quantizes_in_place():
    network = nn.Sequential(
        nn.Linear(96, 64), nn.ReLU(), nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    ).eval()
    x = torch.randn(2, 5, 96)
    before = network(x)
    with pytest.warns(UserWarning, match="31% of the model's weights stay float.*in_proj_weight"):
        assert hf_quant.quantize(network, HfQuantConfig("int8")) is network
    assert len(packed_entries(network)) == 4
    for mode in (torch.enable_grad, torch.no_grad):  # torch takes a fused path without gradients
        with mode():
            assert 0 < relative_error(network(x), before) < 0.01


def test_a_bare_linear_and_a_shared_module_quantize():
    layer = hf_quant.quantize(nn.Linear(64, 64))
    assert isinstance(layer, nn.Linear)
    assert "int4 g32 asym col compact-scales" in repr(layer)
    assert "=int4 row asym col)" in repr(hf_quant.quantize(nn.Linear(32, 64)))
    shared = nn.Linear(64, 64)
    network = hf_quant.quantize(nn.Sequential(shared, shared))
    assert hf_quant.report(network).nbytes == hf_quant.report(layer).nbytes


def test_quantize_refuses_what_it_cannot_do():
    model = quantized(tiny_model())
    with pytest.raises(ValueError, match="already quantized"):
        hf_quant.quantize(model)
    with pytest.raises(ValueError, match="meta device"):
        hf_quant.quantize(nn.Linear(64, 64, device="meta"))
    with pytest.raises(TypeError, match="takes an HfQuantConfig"):
        hf_quant.quantize(nn.Linear(64, 64), "int4")


def test_a_model_that_shares_the_config_object_stays_float():
    first = tiny_model()
    second = type(first)(first.config)
    hf_quant.quantize(first)
    assert "quantization_config" in first.config.to_dict()
    assert "quantization_config" not in second.config.to_dict()
    assert first.model.layers[0].self_attn.config is first.config


def run_traced(function, stop_at=None):
    """Run `function`, and return the lines of the plugin that it ran.

    With `stop_at`, a KeyboardInterrupt is raised in place of the line of that index.
    """
    lines = []

    def trace(frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if not place[0].startswith(PACKAGE):
            return None
        # Unlike Ctrl-C, an error that a tracer raises on these lines skips the block's cleanup.
        if event == "line" and not linecache.getline(*place).lstrip().startswith(("with ", "try:")):
            lines.append(place)
            if len(lines) - 1 == stop_at:
                raise KeyboardInterrupt
        return trace

    def run():
        sys.settrace(trace)
        try:
            function()
        finally:
            sys.settrace(None)

    # A thread of its own keeps the tracer, and any mode of torch, from the other tests.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()
    return lines


def structure(model):
    """All that `quantize` could change. Objects are compared by identity."""

    def described(value):
        if isinstance(value, dict):
            return [(key, id(each)) for key, each in value.items()]
        return id(value)

    modules = [
        (name, type(module), {key: described(value) for key, value in vars(module).items()})
        for name, module in model.named_modules()
    ]
    return modules, dict(vars(model.config))


def small_dbrx():
    """It has tied embeddings, and experts whose parent changes class too."""
    sizes = {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 2, "moe_top_k": 2}
    model = tiny_model("dbrx", d_model=32, n_layers=1, ffn_config=sizes)
    model.config.tie_word_embeddings = True
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys()
    model.tie_weights()
    assert model.lm_head.weight is model.get_input_embeddings().weight
    return model


TEXT = [{"input_ids": torch.arange(256).view(8, 32) % 100}]


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({"method": "nearest"}, 1),
        ({"method": "calibrated", "target_bits": 5.5, "dataset": TEXT}, 24),
    ],
    ids=["without data", "with data"],
)
@pytest.mark.filterwarnings("ignore:hf_quant")
def test_an_interruption_anywhere_leaves_the_model_unchanged(settings, step):
    config = HfQuantConfig(embeddings="int8", **settings)
    expected, probe, model = hf_quant.quantize(small_dbrx(), config), small_dbrx(), small_dbrx()
    lines = run_traced(lambda: hf_quant.quantize(probe, config))
    last = {line: index for index, line in enumerate(lines)}
    first = {line: index for index, line in reversed(list(enumerate(lines)))}
    points = sorted({*first.values(), *last.values()})[::step]
    assert len(points) > 1000 // step // 2

    output, before = logits(model), structure(model)
    weights = {name: each.clone() for name, each in model.state_dict().items()}
    for point in points:
        with pytest.raises(KeyboardInterrupt):
            run_traced(lambda: hf_quant.quantize(model, config), stop_at=point)
        assert structure(model) == before, lines[point]
    assert same_tensors(model.state_dict(), weights) and torch.equal(logits(model), output)
    assert same_tensors(hf_quant.quantize(model, config).state_dict(), expected.state_dict())


def test_a_second_interruption_does_not_stop_the_rollback():
    model = small_dbrx()
    before, snapshot = structure(model), Snapshot(model)
    hf_quant.quantize(model)
    assert len(run_traced(snapshot.restore, stop_at=40)) == 41  # the tracer ends when it raises
    assert structure(model) == before
