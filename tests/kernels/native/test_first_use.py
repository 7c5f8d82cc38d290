"""Each native kernel is compared with the reference before it is used.

The tests break a function of the library, below the Python that calls it, as a compiler might.
"""

import pytest
import torch

from hf_quant_kernels import BackendError, Format, Layout, Request, choose, native, selfcheck
from hf_quant_kernels.formats import FAMILIES
from hf_quant_kernels.gates import GATES
from hf_quant_kernels.native import bindings
from hf_quant_kernels.ops.experts_block import experts_block
from support.backends import DTYPES, relative_error

INT4 = Format.of("int4", column_scale=True)
CPU = torch.device("cpu")


def request_for(op, dtype=torch.float32, fmt=INT4):
    layout = Layout(fmt, 64, 128, 4 if op.startswith("experts") else None)
    return Request(op, CPU, dtype, 1, None if op in ("quant_gmm", "fit_grids") else layout)


class Spoiled:
    """The library, but the arguments of one function pass through `change` first."""

    def __init__(self, functions, name, change):
        self.functions = functions
        honest = getattr(functions, name)
        setattr(self, name, lambda *arguments: honest(*change(*arguments)))

    def __getattr__(self, name):
        return getattr(self.functions, name)


@pytest.fixture
def spoil(monkeypatch):
    def install(name, change):
        library = bindings.load()
        library = library._replace(functions=Spoiled(library.functions, name, change))
        monkeypatch.setattr(bindings, "load", lambda: library)

    monkeypatch.setattr(choose, "_reported_faults", set())
    choose.forget_choices()
    yield install
    choose.forget_choices()


def edited(mirror, edit):
    """A change that calls `edit` on a function's struct, which may arrive as bytes."""

    def change(problem, *rest):
        copy = mirror.from_buffer_copy(problem)
        edit(copy)
        return bytes(copy) if isinstance(problem, bytes) else copy, *rest

    return change


def assert_fault(request):
    choice = choose.choose(request)
    assert choice.implementation.name == "torch"
    assert f"its {request.op} kernel differs from the reference" in choice.passed_over["native"]
    with pytest.raises(BackendError, match="differs from the reference"):
        choose.choose(request, "native")


NO_BIAS = edited(bindings.CProduct, lambda product: setattr(product, "bias", None))
NO_ZEROS = edited(bindings.CWeight, lambda weight: setattr(weight, "zeros", None))
FAULTS = {
    "linear": ("hfq_project", NO_BIAS),
    "head": ("hfq_project", NO_BIAS),
    "experts": ("hfq_project", edited(bindings.CProduct, lambda p: setattr(p, "ids", None))),
    "experts_block": (
        "hfq_experts_block",
        edited(bindings.CExpertsBlock, lambda block: setattr(block.down, "column_scale", None)),
    ),
    "embedding": ("hfq_decode", NO_ZEROS),
    "dequantize": ("hfq_decode", NO_ZEROS),
    "input_gradient": ("hfq_decode", NO_ZEROS),
    "quant_gmm": (
        "hfq_grouped_matmul",
        edited(bindings.CGroupedMatmul, lambda problem: setattr(problem, "bias", None)),
    ),
    "fit_grids": (
        "hfq_fit_grids",
        edited(bindings.CGridSearch, lambda problem: setattr(problem, "start_count", 1)),
    ),
}


@pytest.mark.parametrize("op", FAULTS)
def test_a_broken_kernel_is_not_used(op, spoil):
    assert choose.choose(request_for(op)).implementation.name == "native"
    spoil(*FAULTS[op])
    assert_fault(request_for(op))


@pytest.mark.parametrize("op", sorted(native.NativeImplementation.operations))
def test_no_native_kernel_escapes_the_check(op, spoil, monkeypatch):
    spoil("hfq_project", lambda product: [product])  # another library, whose checks have yet to run
    monkeypatch.setattr(native.NativeKernels, op, lambda *arguments: 1 / 0)
    assert "ZeroDivisionError" in choose.choose(request_for(op)).passed_over["native"]


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(
    ("op", "function", "mirror"),
    [
        ("experts_block", "hfq_experts_block", bindings.CExpertsBlock),
        ("quant_gmm", "hfq_grouped_matmul", bindings.CGroupedMatmul),
    ],
    ids=["experts_block", "quant_gmm"],
)
def test_one_broken_gate_is_noticed(op, function, mirror, gate, spoil):
    def swap(problem):
        if problem.gate == GATES[gate].number:
            problem.gate = GATES["silu" if gate == "relu" else "relu"].number

    spoil(function, edited(mirror, swap))
    assert_fault(request_for(op))


@pytest.mark.parametrize("tokens", [range(1, 3), range(3, 14), range(128, 4096)], ids=str)
def test_a_fault_at_one_size_is_noticed(tokens, spoil):
    def drop_bias(product):
        if product.assignments in tokens:
            product.bias = None

    spoil("hfq_project", edited(bindings.CProduct, drop_bias))
    assert_fault(request_for("linear"))


def test_a_broken_block_warns_and_runs_on_the_sound_kernels(spoil):
    arguments = selfcheck.sample_arguments(
        "experts_block", request_for("experts").layout, torch.float32, 4
    )
    expected = experts_block(*arguments, "torch")
    spoil(*FAULTS["experts_block"])
    with pytest.warns(UserWarning, match="'native' backend's slower, unfused kernels.*differs"):
        assert relative_error(experts_block(*arguments, "native"), expected) < 1e-5


def test_a_kernel_is_checked_once_for_each_format_and_dtype(spoil):
    calls = []
    spoil("hfq_project", lambda product: calls.append(product) or [product])
    for rows, columns in ((8, 64), (4096, 4096)):
        choose.choose(Request("linear", CPU, torch.float32, rows, Layout(INT4, rows, columns)))
    assert len(calls) == len(native.CHECKED_TOKENS)
    choose.choose(request_for("linear", torch.bfloat16))
    choose.choose(request_for("linear", fmt=Format.of("int8")))
    assert len(calls) == 3 * len(native.CHECKED_TOKENS)


@pytest.mark.parametrize("op", FAULTS)
def test_the_check_works_as_a_model_loads(op, spoil):
    """Transformers changes the default device and dtype then."""
    spoil("hfq_project", lambda product: [product])
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
            assert choose.choose(request_for(op), "native").passed_over == {}
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("isa", bindings.runnable_builds())
def test_every_sound_build_passes(isa, dtype, monkeypatch):
    library = bindings.Library(isa, bindings.open_library(bindings.runnable_builds()[isa]))
    monkeypatch.setattr(bindings, "load", lambda: library)
    formats = [*map(Format.of, FAMILIES), Format.of("int4", activations="int8")]
    for fmt in formats:
        assert choose.choose(request_for("experts_block", dtype, fmt), "native").passed_over == {}
