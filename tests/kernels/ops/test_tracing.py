"""The private names of PyTorch that decide on a direct call, and what happens without each."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from hf_quant_kernels import Format, Layout
from hf_quant_kernels.ops import product, tracing
from hf_quant_kernels.selfcheck import sample_arguments

NAMES = [
    "_are_functorch_transforms_active",
    "_get_tracing_state",
    "_is_any_autocast_enabled",
    "_len_torch_dispatch_stack",
    "_current_level",
]
X, WEIGHT, BIAS = sample_arguments("linear", Layout(Format.of("int4"), 8, 64), torch.float32, 2)


def layer(x):
    return product.linear(x, WEIGHT, BIAS)


@pytest.fixture
def dispatched(monkeypatch):
    """One entry for each call that went through the custom op."""
    calls, op = [], product._product_op
    monkeypatch.setattr(product, "_product_op", lambda *given: calls.append(1) or op(*given))
    return calls


def import_without(name, monkeypatch):
    """Give `tracing` the state that it would have if PyTorch had lacked `name` at its import."""
    with pytest.MonkeyPatch.context() as patch:
        if name == "_current_level":
            public = SimpleNamespace(make_dual=forward_ad.make_dual)
            patch.setattr(torch.autograd, "forward_ad", public)
        else:
            patch.delattr(torch._C, name)
        state = runpy.run_path(tracing.__file__)
    for each in (*NAMES[:-1], "_forward_mode", "_ALWAYS_DISPATCH", "MISSING_NAMES"):
        monkeypatch.setattr(tracing, each, state[each])


def test_this_pytorch_has_every_name_and_plain_calls_skip_the_dispatcher(dispatched):
    assert tracing.MISSING_NAMES == []
    layer(X)
    assert dispatched == []


def test_eager_training_skips_the_dispatcher_and_gets_its_gradient(dispatched):
    x = X.clone().requires_grad_()
    for _ in range(2):  # the second call is a bound one
        (grad,) = torch.autograd.grad(layer(x).mul_(2).sum(), x)
        torch.testing.assert_close(grad, 2 * WEIGHT.decode().sum(0).expand_as(x))
    assert dispatched == []


def test_eager_training_notices_a_weight_that_changed_before_the_backward():
    weight = WEIGHT.map(torch.clone)
    out = product.linear(X.clone().requires_grad_(), weight)
    weight.qweight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("name", NAMES)
def test_without_a_name_calls_use_the_dispatcher_and_stay_right(name, dispatched, monkeypatch):
    expected, doubled = layer(X), layer(2 * X)
    import_without(name, monkeypatch)
    (missing,) = tracing.MISSING_NAMES
    assert missing.endswith(name)
    assert torch.equal(layer(X), expected)
    assert dispatched == [1]
    assert torch.equal(make_fx(layer)(X)(2 * X), doubled)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(X).dtype == torch.bfloat16
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode AD"):
        layer(forward_ad.make_dual(X, X))
