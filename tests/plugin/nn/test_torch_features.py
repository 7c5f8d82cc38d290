"""State dicts, transforms, recorded graphs and replicas work on packed modules, or say why not."""

import copy
import itertools
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.autograd import forward_ad

import hf_quant
from hf_quant import CheckpointError, HfQuantConfig
from hf_quant.nn.markers import format_tag
from hf_quant.nn.restore import dequantize_model
from hf_quant_kernels.formats import FAMILIES, Format
from support.backends import relative_error
from support.tiny import load, logits, quantized, same_tensors, saved, tiny_model


def layer(weights="int4", **settings):
    return hf_quant.quantize(nn.Linear(64, 64), HfQuantConfig(weights, **settings))


@pytest.fixture(scope="module")
def moe():
    return quantized(tiny_model("mixtral"), embeddings="int8")


def expert_inputs(tokens=5):
    return torch.randn(tokens, 128), torch.randint(4, (tokens, 2)), torch.rand(tokens, 2)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("formats", [("fp6_e3m2", "fp6_e2m3"), ("int8", "fp8_e4m3")])
def test_a_state_dict_of_another_format_is_refused(formats, assign):
    target, other = (layer(name, method="nearest") for name in formats)
    before = copy.deepcopy(target.state_dict())
    assert [each.shape for each in before.values()] == [each.shape for each in other.parameters()]
    with pytest.raises(RuntimeError, match=f"packed in another format than {formats[0]}"):
        target.load_state_dict(other.state_dict(), assign=assign)
    assert same_tensors(target.state_dict(), before)
    same = layer(formats[0], method="nearest")
    target.load_state_dict(same.state_dict(), assign=assign)
    assert torch.equal(target.weight, same.weight)


def test_cast_or_surplus_packed_tensors_are_refused():
    target = layer()
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(RuntimeError, match=r"qweight is torch.float32.*needs torch.int32"):
        target.load_state_dict({name: each.float() for name, each in layer().state_dict().items()})
    assert same_tensors(target.state_dict(), before)
    with pytest.raises(RuntimeError, match=r"zeros is.*has no such tensor"):
        layer(symmetric=True).load_state_dict(dict(before), strict=False)


def test_a_saved_file_loads_strictly_and_only_into_its_format(tmp_path):
    source = quantized(tiny_model(), "fp6_e3m2", method="nearest")
    state = load_file(saved(source, tmp_path) / "model.safetensors")
    target = copy.deepcopy(source)
    for cast in (lambda each: each, lambda each: each.half().float(), torch.Tensor.bfloat16):
        target.model.layers[0].mlp.up_proj.qweight.zero_()
        markers = {key: cast(each) for key, each in state.items() if each.isnan().any()}
        target.load_state_dict(state | markers)
        assert torch.equal(logits(target), logits(source))
    with pytest.raises(RuntimeError, match="another format"):
        quantized(tiny_model(), "fp6_e2m3", method="nearest").load_state_dict(state)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("fp6_e3m2", "fp6_e2m3"))
    with pytest.raises(CheckpointError, match="another format than fp6_e2m3"):
        load(tmp_path)


def test_formats_have_different_tags():
    formats = [Format.of(name) for name in FAMILIES]
    formats += [
        Format(each.weights, each.group_size, each.symmetric, dtype, False, None)
        for each, dtype in itertools.product(formats, ["bfloat16", "float32"])
        if not each.is_fixed
    ]
    formats += [Format(f"int{bits}", 32, False, "compact") for bits in (2, 3, 4, 5, 6, 8)]
    assert len(set(map(format_tag, formats))) == len(formats)


def with_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.parametrize(
    "transform",
    [
        with_tangent,
        lambda function, x: torch.func.jvp(function, (x,), (x,)),
        lambda function, x: torch.func.grad(lambda each: function(each).sum())(x),
        lambda function, x: torch.vmap(function)(x[None]),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_transform_is_refused_by_name(transform, mode, moe):
    block, (x, ids, routing) = moe.model.layers[0], expert_inputs()
    for function, argument in [
        (block.self_attn.q_proj, x),
        (lambda each: block.mlp.experts(each, ids, routing), x),
        (lambda each: block.mlp.experts(x, ids, each), routing),
    ]:
        with mode():
            expected = function(argument)  # so that the next call could take the shortest path
            with pytest.raises(NotImplementedError, match=r"forward-mode AD or a torch\.func"):
                transform(function, argument)
            assert torch.equal(function(argument), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "record", [lambda *given: torch.export.export(*given).module(), torch.jit.trace]
)
def test_recorded_experts_have_gradients(record, moe):
    experts = moe.model.layers[0].mlp.experts
    graph = record(experts, expert_inputs())
    x, ids, routing = expert_inputs()
    wanted = x.requires_grad_(), routing.requires_grad_()
    actual, expected = (
        [out := each(x, ids, routing), *torch.autograd.grad(out.square().sum(), wanted)]
        for each in (graph, experts)
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert theirs.any() and relative_error(ours, theirs) < 1e-6


def test_a_data_parallel_replica_runs(moe, monkeypatch):
    """torch's own `replicate`, with its copy to the GPUs replaced by one on the CPU."""
    module = import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(module, "_get_device_index", lambda device, *_: device)
    monkeypatch.setattr(
        module,
        "_broadcast_coalesced_reshape",
        lambda tensors, devices, detach: [[each.clone() for each in tensors] for _ in devices],
    )
    replica, tokens = module.replicate(moe, [0])[0], torch.tensor([[3, 7, 9]])
    assert torch.equal(replica(tokens).logits, moe(tokens).logits)
    ours, theirs = (each.model.layers[0].self_attn.q_proj for each in (replica, moe))
    assert ours.packed().qweight is not theirs.qweight
    assert torch.equal(ours.weight, theirs.weight)


def test_a_weight_that_was_read_outlives_a_cast_and_dequantize():
    module = layer()
    weight, view, expected = module.weight, module.weight.T[2:5], module.packed().decode()
    module.double()
    assert (weight + 0).dtype == torch.float32 and torch.equal(weight, expected)
    dequantize_model(module)
    assert torch.equal(weight, expected) and torch.equal(view, expected.T[2:5])
    assert copy.deepcopy(weight).data_ptr() != module.weight.data_ptr()
