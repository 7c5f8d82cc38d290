import dataclasses
import warnings

import pytest
import torch

from hf_quant_kernels import (
    BackendError,
    Format,
    Implementation,
    Layout,
    PackedWeight,
    Request,
    choose,
    register_implementation,
)
from hf_quant_kernels.native import bindings
from hf_quant_kernels.native.kernels import NativeKernels
from hf_quant_kernels.operations import OPERATIONS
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
            return OPERATIONS[request.op].reference(*arguments)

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


class Binder(Recorder):
    """A backend that binds products, for contiguous inputs alone."""

    def bind(self, request, x, weight, bias):
        self.calls.append(("bind", request.op, x.shape))

        def run(x, weight, bias):
            if not x.is_contiguous():
                return None
            self.calls.append("bound")
            return torch.nn.functional.linear(x, weight.decode(), bias)

        return run


def test_any_backend_can_bind_a_repeated_call():
    backend = Binder(lambda request: request.op == "head")
    x, weight, bias = sample_arguments("linear", LAYOUT, torch.float32, 40)
    small, strided = x[:2].view(1, 2, 64), x[:4:2].unsqueeze(0)
    for each in (small, small * 2, strided, x, x):
        out = linear(each, weight, bias, op="head")
        assert relative_error(out, each @ weight.decode().T + bias) < 1e-5
    first_call = [("bind", "head", (1, 2, 64)), ("head", 2)]
    assert backend.calls == [*first_call, "bound", ("head", 2), ("head", 64), ("head", 64)]


@pytest.mark.parametrize("op", ["linear", "experts_block"])
def test_a_repeated_native_call_skips_the_checks(op, monkeypatch):
    layout = dataclasses.replace(LAYOUT, experts=3) if op == "experts_block" else LAYOUT
    function = {"linear": linear, "experts_block": experts_block}[op]
    arguments = sample_arguments(op, layout, torch.float32, 2)
    first = function(*arguments)
    monkeypatch.delattr(PackedWeight, "check")
    assert torch.equal(function(*arguments), first)


def test_a_backend_that_binds_nothing_runs_every_call():
    backend = Recorder(lambda request: True)
    for _ in range(3):
        linear(*sample_arguments("linear", LAYOUT, torch.float32, 1))
    assert backend.calls == [("linear", 1)] * 3


def test_a_backend_is_asked_about_a_new_operation_only_if_it_lists_it(monkeypatch):
    row = OPERATIONS["linear"]._replace(name="novel", opt_in=True)
    monkeypatch.setitem(OPERATIONS, "novel", row)
    backend, request = Recorder(lambda request: True), dataclasses.replace(REQUEST, op="novel")
    choice = choose.choose(request)
    assert choice.implementation.kernel(request) is row.reference
    assert choice.passed_over["recorder"] == "it has no novel kernel"
    backend.operations = {"novel"}
    assert choose.choose(request).implementation is backend
    assert choose.choose(REQUEST).passed_over["recorder"] == "it has no linear kernel"


def test_backends_written_for_release_1_meet_only_its_operations():
    assert {name for name, row in OPERATIONS.items() if not row.opt_in} == {
        *("linear", "head", "experts", "experts_block", "input_gradient", "embedding"),
        *("dequantize", "quant_gmm", "mx_quant_dequant", "mx_dequant", "fit_grids"),
        *("group_quantize", "group_dequantize", "group_reduce"),
    }


def test_an_unknown_operation_is_named():
    with pytest.raises(ValueError, match="Invalid operation: 'lineal'"):
        choose.choose(dataclasses.replace(REQUEST, op="lineal"))


def test_a_request_gives_the_capability_of_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, device.index))
    assert REQUEST.capability is None
    assert dataclasses.replace(REQUEST, device=torch.device("cuda:6")).capability == (8, 6)


def mx_product(backend):
    layout = Layout(Format.of("mxfp4", activations="mxfp4"), 8, 64)
    return linear(*sample_arguments("linear", layout, torch.float32, 2), backend)


@pytest.mark.parametrize("named", ["torch", "native"])
def test_a_named_backend_keeps_others_from_rounding_its_activations(named):
    other = Recorder(lambda request: request.op == "mx_quant_dequant")
    out = mx_product(named)
    assert other.calls == []
    assert relative_error(out, mx_product("auto")) < 1e-5
    assert other.calls == [("mx_quant_dequant", 2)]


def test_a_named_backend_runs_the_helper_kernels_that_it_has():
    backend = Recorder(lambda request: True)
    mx_product("recorder")
    assert backend.calls == [("mx_quant_dequant", 2), ("linear", 2)]


@pytest.mark.parametrize(
    ("backend", "is_native"),
    [("auto", True), ("native", True), ("torch", False), ("recorder", False)],
)
def test_the_search_runs_on_the_named_backend_or_else_the_reference(backend, is_native):
    Recorder(lambda request: False)
    kernel = choose.find_helper("fit_grids", REQUEST.device, torch.float32, 1, backend)
    if is_native:
        assert kernel.__func__ is NativeKernels.fit_grids
    else:
        assert kernel is OPERATIONS["fit_grids"].reference


def test_a_fault_in_a_named_backends_helper_raises(monkeypatch):
    monkeypatch.setattr(bindings, "load", lambda: "its library was not built")
    with pytest.raises(BackendError, match=r"'native' cannot run fit_grids.*was not built"):
        choose.find_helper("fit_grids", REQUEST.device, torch.float32, 1, "native")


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
