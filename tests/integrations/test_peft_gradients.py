"""Gradients through packed weights and their adapters, against the twin's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.nn.low_rank import LowRank
from hf_quant.nn.restore import dequantize_model
from support.adapters import (
    EVERYWHERE,
    EXPERTS,
    adapted,
    assert_same_gradients,
    gradients,
    packed_model,
)
from support.backends import BACKENDS, device_of, relative_error
from support.tiny import TOKENS, logits, packed_entries, tiny_model, twin


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_block_passes_gradients_to_its_input_routing_and_adapter(backend):
    device = device_of(backend)

    def block():
        model = tiny_model("gpt_oss", hidden_size=64, intermediate_size=32)
        layer = model.model.layers[0]
        modules = torch.nn.ModuleDict({"experts": layer.mlp.experts, "q": layer.self_attn.q_proj})
        return hf_quant.quantize(modules.to(device), HfQuantConfig(backend=backend))

    ours, theirs = block(), block()
    dequantize_model(theirs)
    assert [entry.backend for entry in packed_entries(ours).values()] == [backend] * 3
    ids = torch.tensor([[0, 3], [3, 1], [1, 0], [3, 0], [0, 1]], device=device)
    x, routing = (torch.randn(5, width, device=device, requires_grad=True) for width in (64, 2))
    results = []
    for modules in (ours, theirs):
        model = adapted(modules, target_modules=["q"], target_parameters=EXPERTS)
        out = modules.q(modules.experts(x, ids, routing))
        trained = [each for each in model.parameters() if each.requires_grad]
        results.append([out, *torch.autograd.grad(out.square().sum(), [x, routing, *trained])])
    assert len(results[0]) == 9
    for actual, expected in zip(*results, strict=True):
        assert expected.any() and relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("ids_shape", [(0,), (3,), (5, 2), (40,), (67, 3)])
@pytest.mark.parametrize("routing", ["even", "one expert", "some unknown"])
def test_the_grouped_update_equals_the_product_with_each_experts_matrix(ids_shape, routing):
    low, high = {"even": (0, 5), "one expert": (4, 5), "some unknown": (-2, 8)}[routing]
    ids = torch.randint(low, high, ids_shape)
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((len(ids), 9), (5, 3, 9), (5, 7, 3))
    ]
    x, down, up = inputs
    actual = LowRank(down, up, 0.7).experts(x, ids)
    chosen = (ids[..., None] == torch.arange(5)).double()
    expected = torch.einsum("t...e,enk,tk->t...n", chosen, 0.7 * up @ down, x)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        (actual, *torch.autograd.grad(actual, inputs, grad)),
        (expected, *torch.autograd.grad(expected, inputs, grad)),
    )


@pytest.mark.parametrize(
    "model_type, targets",
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["q_proj"], "use_dora": True}),
        ("llama", {"target_modules": [], "target_parameters": ["o_proj.weight"]}),
        ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3"], "use_rslora": True}),
        ("mixtral", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
        ("qwen2_moe", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": r".*\.(q|gate|up|down)_proj"}),
        ("granitemoe", EVERYWHERE),
        ("gpt_oss", {"target_parameters": [*EXPERTS, "gate_up_proj_bias"], "target_modules": []}),
        ("llama4_text", EVERYWHERE),
        ("jetmoe", {"target_modules": [], "target_parameters": ["input_linear.weight"]}),
        ("nemotron_h", {"target_modules": [], "target_parameters": ["up_proj", "down_proj"]}),
    ],
)
def test_an_adapter_attaches_and_learns_as_on_the_twin(model_type, targets):
    model = packed_model(model_type)
    reference, count = adapted(twin(model), **targets), len(packed_entries(model))
    model = adapted(model, **targets)
    assert len(packed_entries(model)) == count
    assert model.targeted_parameter_names == reference.targeted_parameter_names
    assert model.peft_config == reference.peft_config
    assert_same_gradients(gradients(model), gradients(reference))
    assert relative_error(logits(model), logits(reference)) < 1e-5  # with no gradient wanted


@pytest.mark.parametrize("settings", [{"compact_scales": False}, {"method": "nearest"}], ids=str)
def test_an_adapter_learns_on_float_scales(settings):
    model = packed_model(**settings)
    reference = adapted(twin(model), **EVERYWHERE)
    assert_same_gradients(gradients(adapted(model, **EVERYWHERE)), gradients(reference))


def test_all_linear_reaches_the_experts():
    model = adapted(packed_model(), target_modules="all-linear")
    assert sum(name.endswith(tuple(EXPERTS)) for name in model.targeted_parameter_names) == 4


@pytest.mark.parametrize("kept", ["gate_up_proj", "down_proj"])
def test_experts_with_one_float_projection(kept):
    model = packed_model(modules_to_not_convert=(kept,))
    reference = adapted(twin(model), **EVERYWHERE)
    assert_same_gradients(gradients(adapted(model, **EVERYWHERE)), gradients(reference))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = packed_model(embeddings="int8")
    tokens = TOKENS.repeat(1, 3)
    expected = gradients(adapted(twin(model), **EVERYWHERE), tokens)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    assert_same_gradients(gradients(adapted(model, **EVERYWHERE).train(), tokens), expected)
    assert len(calls) == 2


class LargestFloat(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        floats = (each for each in tree_leaves(out) if torch.is_tensor(each))
        self.size = max([self.size, *(each.numel() for each in floats if each.is_floating_point())])
        return out


def test_no_float_weight_is_kept_and_no_stack_is_built():
    def largest(model):
        """In forward and backward, and among what forward saves."""
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each) or each, lambda each: each
        )
        model = adapted(model, r=2, **EVERYWHERE)
        with LargestFloat() as made, hooks:
            gradients(model, TOKENS[:1])
        return made.size, max(each.numel() for each in saved if each.is_floating_point())

    smallest_weight, stack = 128 * 128, 4 * 384 * 128
    model = packed_model(lm_head="int8")
    assert largest(twin(model)) == (stack, stack)  # so the measure would see one
    assert max(largest(model)) < smallest_weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"])
def test_sixteen_bits(dtype):
    """A token near a tie could go to other experts, so this compares a block, not a model."""
    model = packed_model()
    x, ids, routing = torch.randn(20, 128), torch.randint(4, (20, 2)), torch.rand(20, 2)

    def run(model, dtype):
        block = model.model.layers[0].mlp
        adapted(block.to(dtype), target_modules=[], target_parameters=EXPERTS)
        torch.manual_seed(2)
        trained = [each for each in block.parameters() if each.requires_grad]
        for each in trained:
            each.data = 0.1 * torch.randn_like(each)
        out = block.experts(x.to(dtype), ids, routing.to(dtype))
        assert out.dtype == dtype and {each.dtype for each in trained} == {torch.float32}
        return out, *torch.autograd.grad(out.float().square().sum(), trained)

    expected = run(twin(model), torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "autocast"):
        actual = run(model, torch.float32 if dtype == "autocast" else dtype)
    rounding = torch.finfo(torch.bfloat16 if dtype == "autocast" else dtype).eps
    for ours, theirs in zip(actual, expected, strict=True):
        assert 0 < relative_error(ours, theirs) < 2 * rounding
