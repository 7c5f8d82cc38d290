"""A fused model follows every change of its weights, and can be copied, pickled and shared."""

import copy
import gc
import io
import sys
import sysconfig
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch
from torch import nn

from support.fusion import (
    PROMPT,
    assert_generates_as_unfused,
    assert_same_steps,
    lively_model,
    packed,
    packed_model,
    step_errors,
    step_logits,
    unfused_copy,
)
from support.processes import run_python
from support.tiny import logits, twin

pytestmark = pytest.mark.filterwarnings("error:hf_quant is using")

VERSIONS = import_module("hf_quant.host.dict_versions")
PATHS = {"qwen2_moe": {"layers", "head"}, "deepseek_v3": {"attention", "mlp", "moe", "head"}}


@pytest.fixture(params=PATHS)
def model(request, calls):
    """A model that has run fused, and must still do so in the test."""
    model = packed_model(request.param)
    step_logits(model, steps=2)
    calls.clear()
    yield model
    assert calls.take() == PATHS[request.param]


def other_state(model):
    plain = twin(model)
    for parameter in plain.parameters():
        parameter.data = parameter.flip(0)
    return packed(plain).state_dict()


def load_by_swapping(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(other_state(model))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def last(model):
    return model.model.layers[-1]


def edit_after(move):
    def change(model):
        move(model)
        last(model).mlp.gate.weight.neg_()

    return change


def new_data(parameter, make):
    parameter.data = make(parameter.data)


def swap_layers(model):
    layers = model.model.layers
    layers[0], layers[1] = layers[1], layers[0]


def drop_layer(model):
    layers = model.model.layers
    layers.append(copy.deepcopy(layers[0]))
    del layers[0]


def shallow_copy(module, **children):
    other = copy.copy(module)
    other._modules = {**module._modules, **children}
    return other


def copy_list(model):
    layers = model.model.layers
    model.model.layers = shallow_copy(layers, **{"0": layers[1], "1": layers[0]})


def copy_block(model):
    router = copy.deepcopy(last(model).mlp.gate)
    router.weight.neg_()
    last(model).mlp = shallow_copy(last(model).mlp, gate=router)


def new_namespace(model):
    router = last(model).mlp.gate
    router.__dict__ = vars(router) | {"top_k": 1}


CHANGES = {
    "load_state_dict": lambda it: it.load_state_dict(other_state(it)),
    "load_state_dict that assigns": lambda it: it.load_state_dict(other_state(it), assign=True),
    "load_state_dict that swaps": load_by_swapping,
    "a norm in place": lambda it: last(it).input_layernorm.weight.mul_(2),
    "a norm's data in place": lambda it: last(it).input_layernorm.weight.data.mul_(2),
    "a norm's new data": lambda it: new_data(last(it).input_layernorm.weight, torch.neg),
    "a router's new data": lambda it: new_data(last(it).mlp.gate.weight, torch.neg),
    "the head's new data": lambda it: new_data(it.lm_head.weight, torch.neg),
    "codes in place": lambda it: last(it).mlp.experts.qweight_down_proj.bitwise_not_(),
    "a new parameter": lambda it: setattr(
        last(it).mlp.gate, "weight", nn.Parameter(-last(it).mlp.gate.weight)
    ),
    "a new dict of parameters": lambda it: vars(last(it).mlp.gate).update(
        _parameters={"weight": nn.Parameter(-last(it).mlp.gate.weight)}
    ),
    "a new bias": lambda it: setattr(
        last(it).self_attn.o_proj, "bias", nn.Parameter(torch.ones(128))
    ),
    "a float projection": lambda it: setattr(last(it).self_attn, "o_proj", nn.Linear(128, 128)),
    "an epsilon": lambda it: setattr(last(it).input_layernorm, "variance_epsilon", 3.0),
    "a scale": lambda it: setattr(last(it).self_attn, "scaling", 1.0),
    "top_k": lambda it: setattr(last(it).mlp.gate, "top_k", 1),
    "casts of the model": edit_after(lambda it: it.to(torch.bfloat16).to(torch.float32)),
    "casts of a part": edit_after(lambda it: last(it).mlp.gate.double().float()),
    "shared memory": edit_after(lambda it: last(it).mlp.gate.weight.share_memory_()),
    "swapped layers": swap_layers,
    "a dropped layer": drop_layer,
    "a shallow copy of the list": copy_list,
    "a shallow copy of a block": copy_block,
    "a new dict of attributes": new_namespace,
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_call_follows_a_change(name, model):
    before = step_logits(unfused_copy(model), steps=2)
    with torch.no_grad():
        CHANGES[name](model)
    actual = step_logits(model, steps=2)
    assert_same_steps(actual, step_logits(unfused_copy(model), steps=2))
    assert step_errors(actual, before).min() > 1e-3


@pytest.mark.parametrize("has_versions", [True, False])
def test_only_a_change_of_what_was_read_prepares_the_layers_again(has_versions, monkeypatch):
    if not has_versions:
        monkeypatch.setattr(VERSIONS, "_version", None)
    model = packed_model()

    def prepared():
        step_logits(model, steps=2)
        (known,) = model.model.layers.fusion_memo.values()
        return known

    first = prepared()
    last(model).self_attn.note = 1
    assert prepared() is first
    last(model).self_attn.scaling = 1.0
    assert prepared() is not first


def test_dicts_have_versions_wherever_those_can_be_trusted():
    """Without them, each token checks more."""
    is_blind, has_no_gil = (
        sys.version_info[:3] == (3, 13, 0),
        sysconfig.get_config_var("Py_GIL_DISABLED"),
    )
    assert (VERSIONS._version is None) == bool(is_blind or has_no_gil)


def test_filling_an_empty_dict_shows_where_its_version_stays(monkeypatch):
    """The stand-in does on any Python what PyTorch does from 3.12."""
    monkeypatch.setattr(VERSIONS, "_version", id)
    monkeypatch.setattr(VERSIONS, "_USES_WATCHER", True)
    tables = [{}, {"kept": 1}]
    before = VERSIONS.dict_versions(tables)
    assert VERSIONS.dict_versions(tables) == before
    tables[0].update({"new": 1})
    assert VERSIONS.dict_versions(tables) != before


def test_a_weight_that_is_transposed_at_the_same_address(calls):
    model = packed(lively_model(), modules_to_not_convert=["o_proj"])
    logits(model)
    new_data(last(model).self_attn.o_proj.weight, torch.t)
    calls.clear()
    assert_generates_as_unfused(model)
    assert "layers" not in calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_gives_what_a_model_that_never_ran_gives(dtype, model):
    fresh = copy.deepcopy(model).to(dtype)
    assert torch.equal(step_logits(model.to(dtype)), step_logits(fresh))


def test_no_tensor_of_a_16_bit_model_is_kept_as_a_copy(model):
    """A kernel could want a norm or a scale in float32, which an edit in place would not reach."""
    before = logits(model.to(torch.bfloat16))
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.roll(1, 0))
    actual = logits(model)
    assert torch.equal(actual, logits(copy.deepcopy(model))) and not torch.equal(actual, before)


def test_a_cast_or_deleted_model_frees_its_memory(calls):
    def storages(model):
        return [weakref.ref(each.untyped_storage()) for each in last(model).parameters()]

    for model_type in PATHS:
        model = packed_model(model_type)
        logits(model)
        old = weakref.ref(last(model).mlp.gate.weight.untyped_storage())
        gc.disable()
        try:
            logits(model.to(torch.bfloat16))
            assert old() is None
            kept = storages(model)
            assert all(each() is not None for each in kept)
            del model
            assert all(each() is None for each in kept)
        finally:
            gc.enable()
        assert calls.take() == PATHS[model_type]


def test_weights_that_a_state_dict_replaces_are_freed_at_once(model):
    old = [weakref.ref(each.untyped_storage()) for each in last(model).parameters()]
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert all(each() is None for each in old)
    logits(model)


def test_a_block_that_once_ran_alone_keeps_no_replaced_weight(calls):
    model = packed_model("qwen2_moe")
    with last(model).register_forward_hook(lambda *_: None):
        logits(model)
    assert "moe" in calls.take()
    logits(model)
    router = last(model).mlp.gate
    old = weakref.ref(router.weight.untyped_storage())
    router.weight = nn.Parameter(-router.weight.detach())
    logits(model)
    assert old() is None and calls.take() == PATHS["qwen2_moe"]


def test_an_adapter_keeps_tier_1_until_it_is_merged_or_unloaded(calls):
    pytest.importorskip("peft")
    from support.adapters import adapted

    model = packed_model("mixtral")
    before, ordinary = step_logits(model), unfused_copy(model)
    targets = {"target_modules": ["v_proj"], "target_parameters": ["experts.down_proj"]}
    model, ordinary = (adapted(each, **targets).eval() for each in (model, ordinary))
    calls.clear()
    expected = step_logits(ordinary)
    assert_same_steps(step_logits(model), expected)
    assert calls.take() == {"attention", "head"} and step_errors(expected, before).min() > 0.01
    with model.disable_adapter():
        assert_same_steps(step_logits(model), before)
    calls.clear()
    assert torch.equal(step_logits(copy.deepcopy(model).unload()), before)
    assert calls.take() == {"layers", "head"}
    assert_same_steps(step_logits(model.merge_and_unload()), expected)
    assert calls.take() == {"layers", "head"}


def test_an_adapter_on_attention_alone_keeps_tier_2(calls):
    pytest.importorskip("peft")
    from support.adapters import lora

    model = packed_model()
    logits(model)
    calls.clear()
    model.add_adapter(lora(target_modules=["q_proj"]))
    assert_generates_as_unfused(model.eval())
    assert calls.take() == {"attention", "mlp", "head"}


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_runs_fused_on_its_own_weights(duplicate, model, calls):
    expected, other = step_logits(model), duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    calls.clear()
    assert torch.equal(step_logits(other), expected)


def test_a_pickle_is_fused_from_its_first_call_in_a_new_process(tmp_path):
    model = packed_model()
    torch.save((model, PROMPT, logits(model, PROMPT)), tmp_path / "model.pt")
    code = """
        import sys, torch
        model, prompt, expected = torch.load(sys.argv[1], weights_only=False)
        with torch.no_grad():
            assert torch.equal(model(prompt).logits, expected)
        assert model.model.layers.fusion_memo
    """
    run_python(code, tmp_path / "model.pt")


def test_threads_generate_at_once_from_the_first_call(model, threads):
    threads(2)
    prompts = [torch.randint(20, 100, (1 + index % 3, 3 + 5 * index)) for index in range(4)]
    fresh, start = copy.deepcopy(model), threading.Barrier(len(prompts))

    def work(prompt):
        start.wait()
        return step_logits(fresh, prompt, 8)

    with ThreadPoolExecutor(len(prompts)) as pool:
        results = list(pool.map(work, prompts))
    for prompt, actual in zip(prompts, results, strict=True):
        assert torch.equal(actual, step_logits(model, prompt, 8))
