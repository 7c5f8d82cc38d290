"""Whatever could see or change the inside of a layer makes a call take the ordinary path.

Most cases change the result, so that a fused call that ignored them would also be wrong.
"""

import contextlib
import functools

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache, LlamaModel
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama_code

from hf_quant import HfQuantConfig
from hf_quant.fusion import fused_layers, preparing
from hf_quant_kernels import Implementation, choose, register_implementation
from hf_quant_kernels.operations import OPERATIONS
from support.backends import relative_error
from support.fusion import (
    CACHE,
    FLOAT32_ROUNDING,
    PROMPT,
    assert_generates_as_unfused,
    assert_same_steps,
    generate,
    packed_model,
    step_logits,
    unfused_copy,
)
from support.tiny import load, logits

pytestmark = pytest.mark.filterwarnings("error:hf_quant is using")

WHOLE, PARTS = {"layers", "head"}, {"attention", "mlp", "head"}


@pytest.fixture
def model(calls):
    """A model that has run fused, and so has something to forget."""
    model = packed_model()
    step_logits(model, steps=2)  # the second call takes the quick check of what was read
    assert calls.take() == WHOLE
    return model


def assert_close(actual, expected):
    assert relative_error(actual, expected) < FLOAT32_ROUNDING


def halving(function):
    """A patch that poses as the function, as careful packages' patches do."""

    @functools.wraps(function)
    def patched(*arguments, **named):
        out = function(*arguments, **named)
        return (out[0] / 2, *out[1:]) if isinstance(out, tuple) else out / 2

    return patched


def last(model, path=""):
    return model.model.layers[-1].get_submodule(path)


def halve_method(find_owner, name="forward"):
    def change(model, patch):
        owner = find_owner(model)
        if isinstance(owner, nn.Module):
            patch.setitem(vars(owner), name, halving(getattr(owner, name)))
        else:
            patch.setattr(owner, name, halving(getattr(owner, name)))

    return change


def register_sdpa(model, patch):
    patch.setitem(
        transformers.AttentionInterface._global_mapping, "sdpa", halving(sdpa_attention_forward)
    )


def replace(path, make):
    parent, _, name = path.rpartition(".")
    return lambda model, patch: patch.setitem(
        last(model, parent)._modules, name, make(last(model, path))
    )


def with_tanh(module):
    return nn.Sequential(module, nn.Tanh())


NO_ATTENTION = PARTS - {"attention"}
# Each change, and what still runs fused with it.
CHANGES = {
    "a layer's forward": (halve_method(lambda it: it.model.layers[0]), PARTS),
    "a projection's forward": (halve_method(lambda it: last(it, "self_attn.v_proj")), PARTS),
    "an activation's forward": (halve_method(lambda it: last(it, "mlp.act_fn")), PARTS),
    "the layer's class": (halve_method(lambda _: llama_code.LlamaDecoderLayer), PARTS),
    "the norm's class": (halve_method(lambda _: llama_code.LlamaRMSNorm), PARTS),
    "the MLP's class": (halve_method(lambda _: llama_code.LlamaMLP), PARTS - {"mlp"}),
    "type(mlp)": (halve_method(lambda it: type(last(it, "mlp"))), PARTS),
    "type(q_proj)": (halve_method(lambda it: type(last(it, "mlp.up_proj"))), PARTS - {"mlp"}),
    "the rotation": (halve_method(lambda _: llama_code, "apply_rotary_pos_emb"), PARTS),
    "torch's sdpa": (
        halve_method(lambda _: functional, "scaled_dot_product_attention"),
        NO_ATTENTION,
    ),
    "a registered sdpa": (register_sdpa, NO_ATTENTION),
    "the cache's class": (halve_method(lambda _: DynamicCache, "update"), PARTS),
    "the cache layer's class": (halve_method(lambda _: DynamicLayer, "update"), PARTS),
    "a replaced projection": (replace("mlp.down_proj", with_tanh), PARTS),
    "a replaced activation": (replace("mlp.act_fn", lambda _: nn.Mish()), PARTS),
    "a replaced norm": (replace("input_layernorm", lambda _: nn.LayerNorm(128)), PARTS),
    "a replaced MLP": (replace("mlp", lambda _: nn.Identity()), PARTS),
}


@pytest.mark.parametrize("name", CHANGES)
def test_replaced_code_runs_and_fusion_returns_once_it_is_gone(name, model, calls):
    change, still_fused = CHANGES[name]
    before, ordinary = logits(model), unfused_copy(model)
    calls.clear()
    results = []
    for each in (model, ordinary):
        with pytest.MonkeyPatch.context() as patch:
            change(each, patch)
            results.append(logits(each))
    assert calls.take() == still_fused
    assert_close(*results)
    assert relative_error(results[0], before) > 0.01
    assert torch.equal(logits(model), before) and calls.take() == WHOLE


def test_an_sdpa_that_is_assigned_to_the_interface(model, calls):
    ALL_ATTENTION_FUNCTIONS["sdpa"] = halving(sdpa_attention_forward)
    try:
        assert_close(logits(model), logits(unfused_copy(model)))
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
    assert calls.take() == NO_ATTENTION


@pytest.mark.parametrize("model_type", ["qwen3", "qwen2_moe"])
def test_a_hook_on_any_module_of_a_layer_runs(model_type, calls):
    model = packed_model(model_type)
    expected, ordinary = logits(model), unfused_copy(model)
    for name, _ in last(model).named_modules():
        for register in ("register_forward_pre_hook", "register_forward_hook"):
            seen = []
            for each in (model, ordinary):
                with getattr(last(each, name), register)(lambda *_, s=seen, e=each: s.append(e)):
                    calls.clear()
                    assert_close(logits(each), expected)
                    assert "layers" not in calls, name
            assert seen.count(model) == seen.count(ordinary), name
    assert torch.equal(logits(model), expected) and calls.take() == WHOLE


def test_a_patch_on_one_gemma_norm(calls):
    model = packed_model("gemma")
    before, ordinary = logits(model), unfused_copy(model)
    for each in (model, ordinary):
        norm = last(each, "post_attention_layernorm")
        norm._norm = halving(norm._norm)
    calls.clear()
    assert_close(logits(model), logits(ordinary))
    assert calls.take() == PARTS and relative_error(logits(model), before) > 1e-3


def test_a_parametrized_weight(model, calls):
    ordinary = unfused_copy(model)
    for each in (model, ordinary):
        parametrize.register_parametrization(last(each, "input_layernorm"), "weight", nn.Tanh())
    assert_close(logits(model), logits(ordinary))
    assert calls.take() == PARTS


class HalvedSilu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (halving(function) if function is functional.silu else function)(
            *args, **kwargs or {}
        )


CONTEXTS = {
    "a hook on all modules": lambda: nn.modules.module.register_module_forward_hook(
        lambda module, _, out: out / 2 if isinstance(module, nn.Linear) else None
    ),
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "a function mode": HalvedSilu,
    "a dispatch mode": lambda: FlopCounterMode(display=False),
}


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_context_that_sees_every_operation(name, model, calls):
    ordinary = unfused_copy(model)
    with CONTEXTS[name]():
        assert torch.equal(logits(model), logits(ordinary)) and not calls


def test_a_default_device_changes_nothing(model, calls):
    with torch.device("cpu"):
        assert_generates_as_unfused(model)
    assert calls.take() == WHOLE


def test_gradients(model, calls):
    gradients = []
    for each in (model, unfused_copy(model)):
        each(PROMPT, labels=PROMPT).loss.backward()
        gradients.append(each.model.embed_tokens.weight.grad)
    assert torch.equal(*gradients) and not calls


def test_dropout_in_training_mode_without_gradients(calls):
    model, results = packed_model("phi3", attention_dropout=0.3, resid_pdrop=0.3), []
    logits(model)
    calls.clear()
    for each in (model, unfused_copy(model)):
        torch.manual_seed(1)
        results.append(logits(each.train()))
    assert torch.equal(*results) and not calls


@pytest.mark.parametrize("output", ["attentions", "hidden_states", "router_logits"])
@pytest.mark.parametrize("is_in_config", [False, True])
def test_requested_inner_outputs(output, is_in_config, calls):
    model, results = packed_model("mixtral", "eager"), []
    for each in (model, unfused_copy(model)):
        if is_in_config:
            setattr(each.config, f"output_{output}", True)
        with torch.no_grad():
            results.append(each(PROMPT, **{f"output_{output}": True} if not is_in_config else {}))
    assert len(results[0][output]) >= 2 and calls.take() <= {"head"}
    assert all(map(torch.equal, results[0][output], results[1][output]))
    setattr(model.config, f"output_{output}", False)
    logits(model)  # Transformers' hooks are still there, and do nothing
    assert calls.take() == WHOLE


def test_hidden_states_are_recorded_once_on_each_call(model):
    for _ in range(2):
        assert len(generate(model, steps=1, output_hidden_states=True).hidden_states[0]) == 3


def test_a_hook_that_reads_eager_attention_weights(calls):
    model, weights = packed_model("llama", "eager"), []
    last(model, "self_attn").register_forward_hook(lambda *call: weights.append(call[2][1]))
    logits(model, PROMPT)
    assert weights[0].shape == (2, 4, 5, 5) and calls["attention"] == 1  # the other layer's


def test_offloaded_layers(llama, calls, tmp_path):
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), "cpu")
    places |= dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), "disk")
    load(llama, "int4").save_pretrained(tmp_path / "packed")
    model = load(tmp_path / "packed", device_map=places, offload_folder=tmp_path / "disk")
    actual = step_logits(model)
    assert calls == {"attention": 2 * 4}
    assert_same_steps(actual, step_logits(load(llama, HfQuantConfig(fused=False))))
    assert last(model, "mlp.up_proj").qweight.is_meta


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", ["compile", "export", "jit"])
def test_a_traced_graph_holds_every_layer(tracer, model, calls):
    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, tokens):
            return self.model(tokens, use_cache=False).logits

    other = PROMPT.flip(1)
    with torch.no_grad():
        if tracer == "compile":
            traced = torch.compile(Logits(), backend="eager", fullgraph=True)
        elif tracer == "export":
            traced = torch.export.export(Logits(), (PROMPT,)).module()
        else:
            traced = torch.jit.trace(Logits(), PROMPT, check_trace=False)
        assert_close(traced(other), logits(unfused_copy(model), other))
    assert not calls


class HalvingCache(DynamicCache):
    update = halving(DynamicCache.update)


class HalvingLayer(DynamicLayer):
    update = halving(DynamicLayer.update)


@pytest.mark.parametrize("kind", ["subclass", "layer", "patched"])
def test_an_unknown_cache(kind, model, calls):
    def new_cache():
        cache = (HalvingCache if kind == "subclass" else DynamicCache)(config=model.config)
        if kind == "layer":
            cache.layers[1] = HalvingLayer()
        elif kind == "patched":
            cache.layers[1].update = halving(cache.layers[1].update)
        return {CACHE: cache}

    actual = step_logits(model, **new_cache())
    assert calls.take() == PARTS
    assert_same_steps(actual, step_logits(unfused_copy(model), **new_cache()))


def test_a_mask_for_each_head_keeps_tier_1(model, calls):
    mask = torch.randn(2, 4, 5, 5)
    expected = logits(unfused_copy(model), PROMPT, attention_mask=mask)
    assert_close(logits(model, PROMPT, attention_mask=mask), expected)
    assert calls.take() == PARTS


def test_an_unknown_mask_or_argument(model, calls):
    class Mask(torch.Tensor):
        pass

    for inputs in [{"attention_mask": torch.randn(2, 1, 5, 5).as_subclass(Mask)}, {"new_idea": 1}]:
        assert_close(logits(model, PROMPT, **inputs), logits(unfused_copy(model), PROMPT, **inputs))
        assert not calls.take() & {"layers", "attention"}


def test_another_attention_implementation(model, calls, monkeypatch):
    table = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(table, "halved", halving(sdpa_attention_forward))
    model.config._attn_implementation = "halved"
    assert_close(logits(model), logits(unfused_copy(model)))
    assert calls.take() == NO_ATTENTION


@contextlib.contextmanager
def other_backend(operation):
    class Halving(Implementation):
        name, rank, operations = "halving", 250, (operation,)

        def refusal(self, request):
            return None

        def kernel(self, request):
            return halving(OPERATIONS[operation].reference)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose, "_implementations", list(choose._implementations))
        # The chooser would refuse a backend whose results differ.
        patch.setattr(
            choose,
            "_refusal",
            lambda each, request, ask=choose._refusal: (
                None if each.name == "halving" and request.op == operation else ask(each, request)
            ),
        )
        register_implementation(Halving())
        yield
    choose.forget_choices()


@pytest.mark.parametrize(("model_type", "operation"), [("llama", "linear"), ("mixtral", "experts")])
def test_another_packages_backend_runs_its_products(model_type, operation, calls):
    model = packed_model(model_type)
    before = logits(model)
    calls.clear()
    with other_backend(operation):
        actual, expected = logits(model), logits(unfused_copy(model))
    assert calls.take() == {"attention", "head"}
    assert_close(actual, expected)
    assert relative_error(actual, before) > 0.01
    assert torch.equal(logits(model), before) and calls.take() == WHOLE


def test_other_code_finds_the_real_layers_even_inside_the_models_forward(model, calls):
    layers, seen = model.model.layers, []
    model.model.embed_tokens.register_forward_hook(lambda *_: seen.append(model.model.layers[:2]))
    logits(model)
    assert type(seen[0]) is nn.ModuleList and list(seen[0]) == list(layers)
    assert calls.take() == WHOLE


def test_a_forward_that_acts_between_the_layers(model, calls, monkeypatch):
    def forward(self, input_ids, **_):
        x = self.embed_tokens(input_ids)
        angles = self.rotary_emb(x, torch.arange(x.shape[1])[None])
        for layer in self.layers[: self.config.num_hidden_layers]:
            x = layer(x, attention_mask=None, position_embeddings=angles).tanh()
        return transformers.modeling_outputs.BaseModelOutputWithPast(x)

    monkeypatch.setattr(LlamaModel, "forward", forward)
    assert_close(logits(model), logits(unfused_copy(model)))
    assert calls.take() == PARTS


def test_a_layer_that_differs_from_its_own_code_is_not_fused(calls, monkeypatch):
    """A wrong row of the table stands for a release of Transformers that has changed the layer."""

    def misread(*arguments, read_layer=fused_layers.read_layer):
        read = read_layer(*arguments)
        return read._replace(block=read.block._replace(residual_scale=0.8))

    monkeypatch.setattr(fused_layers, "read_layer", misread)
    monkeypatch.setattr(preparing, "_agreed", set())
    with pytest.warns(UserWarning, match="fused LlamaDecoderLayer differs from its own code"):
        assert_generates_as_unfused(packed_model())
    assert calls.take() == PARTS
