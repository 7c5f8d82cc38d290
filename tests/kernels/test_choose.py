import dataclasses
import warnings

import pytest
import torch

from hf_quant_kernels import (
    BackendError,
    Format,
    Implementation,
    Layout,
    Request,
    choose,
    reference,
    register_implementation,
)
from hf_quant_kernels.native import bindings
from hf_quant_kernels.native.kernels import NativeKernels
from hf_quant_kernels.ops.decode import embedding
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.ops.product import linear
from hf_quant_kernels.selfcheck import sample_arguments
from support.backends import relative_error

LAYOUT = Layout(Format.of("int4"), 8, 64)
REQUEST = Request("linear", torch.device("cpu"), torch.float32, 1, LAYOUT)


@pytest.fixture(autouse=True)
def fresh_chooser(monkeypatch):
    monkeypatch.setattr(choose, "_reported_faults", set())
    monkeypatch.setattr(choose, "_implementations", list(choose._implementations))
    choose.forget_choices()
    yield
    choose.forget_choices()


class Recorder(Implementation):
    """Another package's backend: the reference, for the requests that `wanted` picks."""

    name, rank = "recorder", 250

    def __init__(self, wanted):
        self.wanted, self.calls = wanted, []
        register_implementation(self)

    def refusal(self, request):
        return None if self.wanted(request) else "it is not wanted"

    def kernel(self, request):
        def run(*arguments):
            self.calls.append((request.op, request.rows))
            return reference.KERNELS[request.op](*arguments)

        return run


@pytest.mark.parametrize(
    ("changes", "winner", "reason"),
    [
        ({}, "native", None),
        ({"dtype": torch.float64}, "torch", "only in float32, bfloat16 and float16"),
        ({"device": torch.device("mps")}, "torch", "only on the CPU"),
        ({"op": "mx_dequant", "layout": None}, "torch", "no mx_dequant kernel"),
    ],
)
def test_the_best_backend_wins_and_the_better_ranked_say_why_not(changes, winner, reason):
    choice = choose.choose(dataclasses.replace(REQUEST, **changes))
    assert choice.implementation.name == winner
    assert choice.passed_over["triton"]
    assert reason is None or reason in choice.passed_over["native"]


def test_a_named_backend_never_falls_back():
    x, weight, _ = sample_arguments("linear", LAYOUT, torch.float64, 2)
    with pytest.raises(BackendError, match=r"'native' cannot run linear in torch.float64 on cpu"):
        linear(x, weight, None, "native")
    assert relative_error(linear(x, weight), x @ weight.decode().double().T) < 1e-14


def test_another_package_can_take_some_requests():
    x, weight, _ = sample_arguments("linear", LAYOUT, torch.float32, 40)
    linear(x, weight, op="head")  # a choice that is remembered must not hide the newcomer
    recorder = Recorder(lambda request: request.op in ("head", "embedding") and request.rows > 16)
    for rows in (3, 40):
        linear(x[:rows], weight)
        linear(x[:rows], weight, op="head")
        embedding(torch.zeros(rows, dtype=torch.long), weight, torch.float32)
    assert recorder.calls == [("head", 64), ("embedding", 64)]
    assert choose.choose(REQUEST).passed_over["recorder"] == "it is not wanted"
    with pytest.raises(ValueError, match="'recorder' is taken"):
        register_implementation(recorder)
    with pytest.raises(TypeError, match="instance of Implementation"):
        register_implementation(Recorder)


def test_a_slower_backends_shortcut_does_not_displace_a_faster_backend():
    recorder = Recorder(lambda request: request.op == "experts")
    experts_block(
        *sample_arguments("experts_block", Layout(Format.of("int4"), 64, 64, 3), torch.float32, 2)
    )
    assert recorder.calls == [("experts", 2)] * 2


def test_a_missing_library_warns_once_and_the_reference_runs(monkeypatch):
    monkeypatch.setattr(bindings, "load", lambda: "its library was not built")
    x, weight, _ = sample_arguments("linear", LAYOUT, torch.float32, 9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [linear(x[:rows], weight) for rows in (1, 9)]
    assert [str(each.message) for each in caught] == [
        "hf_quant is using the slower 'torch' backend in place of 'native': "
        "its library was not built."
    ]
    assert torch.equal(outputs[1], linear(x, weight, None, "torch"))


def test_a_miscompiled_library_is_not_used(monkeypatch):
    honest = NativeKernels.linear
    monkeypatch.setattr(NativeKernels, "linear", lambda *arguments: honest(*arguments).flip(1))
    library = bindings.load()._replace(isa="miscompiled")
    monkeypatch.setattr(bindings, "load", lambda: library)
    state = torch.get_rng_state()
    choice = choose.choose(REQUEST)
    assert choice.implementation.name == "torch"
    assert "differs from the reference" in choice.passed_over["native"]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("op", ["linear", "experts", "embedding", "experts_block"])
def test_the_packed_operators_pass_opcheck(op):
    layout = Layout(Format.of("int4", column_scale=True), 16, 70, 3 if "experts" in op else None)
    x, weight, *rest = sample_arguments(op, layout, torch.float32, 4)
    if op == "embedding":
        name, arguments = (
            "packed_decode",
            (x.view(2, 2), *weight.tensors, layout.key, torch.float32),
        )
    elif op == "experts_block":
        down, ids, routing, gate = rest
        name, arguments = (
            "packed_experts_block",
            (
                x,
                [*weight.tensors],
                [*down.tensors],
                ids,
                routing,
                layout.key,
                down.layout.key,
                gate,
            ),
        )
    else:
        ids, bias = rest if op == "experts" else (None, *rest)
        name, arguments = (
            "packed_product",
            (x.requires_grad_(), ids, bias.requires_grad_(), *weight.tensors, layout.key, op),
        )
    results = torch.library.opcheck(getattr(torch.ops.hf_quant, name), (*arguments, "auto"))
    assert set(results.values()) == {"SUCCESS"}


class Reshaper(Recorder):
    def __init__(self, change):
        super().__init__(lambda request: True)
        self.change = change

    def kernel(self, request):
        return lambda *arguments: self.change(Recorder.kernel(self, request)(*arguments))


def test_another_packages_result_may_have_any_strides_but_only_its_shape():
    x, weight, _ = sample_arguments("linear", LAYOUT, torch.float32, 6)
    x, ids = x.view(2, 3, 64).requires_grad_(), torch.tensor([[1, 5], [7, 0]])

    def results():
        out = linear(x, weight)
        rows = embedding(ids, weight, torch.float32)
        return linear(x.detach(), weight), out, *torch.autograd.grad(out.square().sum(), x), rows

    expected = results()
    backend = Reshaper(lambda out: out.T.contiguous().T)
    torch.testing.assert_close(results(), expected)
    assert {op for op, _ in backend.calls} == {"linear", "embedding", "input_gradient"}
    backend.change = lambda out: out.T
    with pytest.raises(BackendError, match=r"returned \(8, 6\) for \(6, 8\)"):
        linear(x, weight)
