"""Tier 3 on the Triton backend: `generate` with each cache, and compiled steps on a static one."""

import copy
import sys
from types import MethodType, SimpleNamespace

import pytest
import torch
from accelerate import dispatch_model
from torch import nn
from transformers import CompileConfig, DynamicCache, StaticCache
from transformers.integrations import hub_kernels

import hf_quant
from gpu.steps import fused_calls
from hf_quant import host
from hf_quant.fusion import fused_layers
from hf_quant.fusion.guards import guarded_weights
from support.backends import device_of, needs_triton, relative_error
from support.fusion import (
    FLOAT32_ROUNDING,
    LEFT_PADDED,
    PROMPT,
    assert_same_steps,
    lively_model,
    packed,
    step_logits,
)
from support.simulated_devices import simulated_devices
from support.simulated_triton import interpret_launches
from support.tiny import twin
from support.tiny_configs import rope

pytestmark = [needs_triton, pytest.mark.filterwarnings("error:hf_quant is using")]

DEVICE = device_of("triton")
SIZES = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def small_model(model_type="llama", attention="sdpa", **changes):
    """Only one matrix is packed, because float ones are much quicker to interpret."""
    model = lively_model(model_type, attention=attention, **SIZES | changes).to(DEVICE)
    floats = [name for name, each in model.named_modules() if type(each) is nn.Linear]
    floats.remove("model.layers.0.mlp.down_proj")
    return packed(model, backend="triton", modules_to_not_convert=floats)


@pytest.fixture(scope="module")
def first_model():
    return small_model(num_hidden_layers=1)


@pytest.fixture
def model(first_model):
    return copy.deepcopy(first_model)


@pytest.fixture
def graphs():
    """A backend for `torch.compile`, and the `codes` of the graphs that it has been given."""
    codes = []

    def record(graph, inputs):
        codes.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    yield SimpleNamespace(record=record, codes=codes)
    torch.compiler.reset()


def layers_entry(model):
    return next(entry for entry in hf_quant.report(model).fusion if entry.part == "layers")


def run(model, **options):
    return step_logits(
        model, PROMPT[1:].to(DEVICE), 3, attention_mask=LEFT_PADDED[1:].to(DEVICE), **options
    )


def test_generate_with_a_window_a_soft_cap_and_padding():
    windows = {"layer_types": ["sliding_attention"], "sliding_window": 6}
    model = small_model(
        "gemma2", "eager", num_hidden_layers=1, attn_logit_softcapping=1.5, **windows
    )
    expected = run(twin(model))
    assert layers_entry(model).backend == "triton"
    with fused_calls(least=1) as calls:
        assert_same_steps(run(model), expected)
    assert calls == [5, 1, 1]
    # The first call is the rehearsal. The window is full for the last step, which is not fused.
    with fused_calls(least=1) as calls:
        assert_same_steps(run(model, cache_implementation="static", disable_compile=True), expected)
    assert calls[-2:] == [1, 1] and calls.count(1) == 2


def test_generate_compiles_the_layers_as_one_op(model, graphs):
    settings = CompileConfig(fullgraph=True, backend=graphs.record, mode=None)
    settings._compile_all_devices = True
    expected = run(twin(model))
    with fused_calls(least=3):
        assert_same_steps(
            run(model, cache_implementation="static", compile_config=settings), expected
        )
    (code,) = graphs.codes
    assert code.count("hf_quant.static_layers") == 1 and "scaled_dot_product" not in code


def test_a_graph_break_before_the_layers_leaves_them_one_op(graphs):
    """A dynamic rotary embedding branches on the positions."""
    model = small_model(num_hidden_layers=1, **rope(rope_type="dynamic", factor=8.0))
    settings = CompileConfig(backend=graphs.record, mode=None)
    settings._compile_all_devices = True
    expected = run(twin(model))
    assert_same_steps(run(model, cache_implementation="static", compile_config=settings), expected)
    assert len(graphs.codes) > 1
    assert sum("hf_quant.static_layers" in code for code in graphs.codes) == 1
    assert not model.model.layers.fusion_memo.for_tracing.is_gathering


@torch.no_grad()
def test_a_compiled_step_follows_changes_that_no_eager_call_has_seen(model, graphs):
    layer, text = model.model.layers[0], PROMPT[:1].to(DEVICE)
    cache = {host.cache_argument(model): StaticCache(model.config, 8)}
    model(text[:, :1], **cache)
    step = torch.compile(model.model, fullgraph=True, backend=graphs.record)

    def assert_step_is_right(index):
        actual = step(text[:, index : index + 1], **cache).last_hidden_state
        expected = twin(model).model(text[:, : index + 1]).last_hidden_state[:, -1:]
        assert relative_error(actual, expected) < FLOAT32_ROUNDING

    layer.mlp.up_proj.weight.data = layer.mlp.up_proj.weight * 2  # at a new address
    assert_step_is_right(1)
    layer.post_attention_layernorm.variance_epsilon = 0.5
    assert_step_is_right(2)
    assert ["static_layers" in code for code in graphs.codes] == [True, False]


@torch.no_grad()
def test_an_eager_call_takes_away_a_rehearsal_that_no_longer_holds(model):
    layers, token = model.model.layers, PROMPT[:1, :1].to(DEVICE)

    def rehearsal():
        model(token, **{host.cache_argument(model): StaticCache(model.config, 8)})
        return layers.fusion_memo.for_tracing.rehearsal

    first = rehearsal()
    assert first is not None and rehearsal() is first
    layers[0].mlp.register_forward_hook(lambda *_: None)
    assert rehearsal() is None


@torch.no_grad()
def test_a_failed_check_leaves_the_ordinary_path_and_a_reason(model, monkeypatch):
    from hf_quant_kernels.implementation import FailedCheck
    from hf_quant_kernels.triton import guard
    from hf_quant_kernels.triton.layers import checking, stack

    def fail(*_):
        raise FailedCheck("its attention kernel is wrong")

    assert layers_entry(model).backend == "triton"
    monkeypatch.setattr(guard, "needs_check", lambda device: True)
    monkeypatch.setattr(guard, "fault", lambda *_: None)
    monkeypatch.setattr(checking, "check", fail)
    monkeypatch.setattr(stack, "_passed", set())
    monkeypatch.setattr(stack, "_faults", {})
    token = PROMPT[:1, :1].to(DEVICE)
    with pytest.warns(UserWarning, match="unfused path: its attention kernel is wrong"):
        actual = model(token).logits
    assert relative_error(actual, twin(model)(token).logits) < FLOAT32_ROUNDING
    assert layers_entry(model).reason == "its attention kernel is wrong"


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu uses the real ones")
@torch.no_grad()
def test_each_gpu_runs_its_own_layers_fused_and_never_waits(monkeypatch):
    model = small_model(attention="eager", num_hidden_layers=2)
    text = PROMPT[:1, :1]
    expected = twin(model)(text).logits[:, -1:]
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1)
    monkeypatch.setattr(host, "is_watched", lambda: False)  # the simulation is a function mode
    monkeypatch.setattr(fused_layers, "_compare", lambda *_: None)  # which is slow to interpret
    with simulated_devices(monkeypatch) as gpus:
        interpret_launches(monkeypatch, gpus)
        model, text = dispatch_model(model, places, skip_keys=list(host.CACHE_NAMES)), text.to(0)
        cache = DynamicCache(config=model.config)
        assert layers_entry(model).backend == "triton"
        for index, layer in enumerate(cache.layers):  # Transformers copies to the GPU for this
            layer.lazy_initialization(*torch.empty(2, 1, 1, 0, 16, device=index))
        run_layers, seen = model.model.layers.run, []

        def watched(*arguments):
            gpus.launches.clear(), gpus.waits.clear()
            out = run_layers(*arguments)
            cache.reorder_cache(beams)
            seen.extend([sum(name.startswith("triton") for name in gpus.launches), gpus.waits[:]])
            return out

        beams = torch.zeros(1, dtype=torch.int64, device=0)
        with host.replaced(model.model.layers, "run", watched):
            actual = model(text, **{host.cache_argument(model): cache}).logits
        assert seen == [2 * 8, []]
        assert [layer.keys.device.index for layer in cache.layers] == [0, 1]
        assert relative_error(actual, expected) < FLOAT32_ROUNDING
        model.model.layers[1].mlp.up_proj._hf_hook.io_same_device = True
        assert layers_entry(model).reason == "up_proj has Accelerate's hook"


@torch.no_grad()
def test_the_kernels_that_transformers_takes_from_the_hub_by_default_stay_fused(model, monkeypatch):
    kernels = pytest.importorskip("kernels", minversion="0.19")
    if not hasattr(hub_kernels, "get_kernel_mapping_transformers") or not hasattr(
        type(model.model.norm), "kernel_layer_name"
    ):
        pytest.skip("this Transformers takes no such kernels")

    layer = model.model.layers[0]

    def stand_in_layer(repository):
        own = type(layer.input_layernorm if "Norm" in repository.layer_name else layer.mlp.act_fn)
        return type("Layer", (nn.Module,), {"forward": lambda self, x: own.forward(self, x)})

    layers = sys.modules[kernels.LayerRepository.__module__]
    monkeypatch.setattr(layers, "_CACHED_LAYER", {})
    monkeypatch.setattr(layers, "_validate_layer", lambda **_: None)
    monkeypatch.setattr(kernels.LayerRepository, "load", stand_in_layer)
    defaults = hub_kernels.get_kernel_mapping_transformers()
    with kernels.use_kernel_mapping(
        {name: defaults[name] for name in ("RMSNorm", "SiLU")}, inherit_mapping=False
    ):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cuda")
    assert "forward" in vars(layer.input_layernorm) and "forward" in vars(layer.mlp.act_fn)
    assert layers_entry(model).backend == "triton"

    token, cache = (
        PROMPT[:1, :1].to(DEVICE),
        {host.cache_argument(model): StaticCache(model.config, 8)},
    )
    model(token, **cache)
    rehearsal, layers = model.model.layers.fusion_memo.for_tracing.rehearsal, model.model.layers
    assert guarded_weights(layers, rehearsal.guards, rehearsal.weight_count)

    layer.input_layernorm.forward = MethodType(lambda self, x: x, layer.input_layernorm)
    assert layers_entry(model).reason == "input_layernorm has a replaced forward"
