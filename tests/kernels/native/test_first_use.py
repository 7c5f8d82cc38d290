"""Each native kernel is compared with the reference before it is used.

The tests break a function of the library, below the Python that calls it, as a compiler might.
"""

import ctypes
import functools
import itertools

import pytest
import torch

from hf_quant_kernels import BackendError, Format, Layout, Request, choose, native, selfcheck
from hf_quant_kernels.formats import FAMILIES
from hf_quant_kernels.gates import GATES
from hf_quant_kernels.native import bindings, interface
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.ops.block_checks import NotFusable
from hf_quant_kernels.ops.blocks import FusedLayers
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.reference import blocks, matmul
from hf_quant_kernels.reference.blocks import STEPS
from support import exact_blocks
from support.backends import DTYPES, compact, relative_error
from support.random_blocks import Maker

INT4 = Format.of("int4", column_scale=True)
CPU = torch.device("cpu")
FUSED = [*STEPS, "coded_attention", "float_linear", "decoder_layers"]
WITHOUT_LAYOUT = ["quant_gmm", "fit_grids", *FUSED]


def request_for(op, dtype=torch.float32, fmt=INT4):
    layout = Layout(fmt, 64, 128, 4 if op.startswith("experts") else None)
    return Request(op, CPU, dtype, 1, None if op in WITHOUT_LAYOUT else layout)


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


NO_BIAS = edited(interface.CProduct, lambda product: setattr(product, "bias", None))
NO_ZEROS = edited(interface.CWeight, lambda weight: setattr(weight, "zeros", None))
FAULTS = {
    "linear": ("hfq_project", NO_BIAS),
    "head": ("hfq_project", NO_BIAS),
    "experts": ("hfq_project", edited(interface.CProduct, lambda p: setattr(p, "ids", None))),
    "experts_block": (
        "hfq_experts_block",
        edited(interface.CExpertsBlock, lambda block: setattr(block.down, "column_scale", None)),
    ),
    "embedding": ("hfq_decode", NO_ZEROS),
    "dequantize": ("hfq_decode", NO_ZEROS),
    "input_gradient": ("hfq_decode", NO_ZEROS),
    "quant_gmm": (
        "hfq_grouped_matmul",
        edited(interface.CGroupedMatmul, lambda problem: setattr(problem, "bias", None)),
    ),
    "fit_grids": (
        "hfq_fit_grids",
        edited(interface.CGridSearch, lambda problem: setattr(problem, "start_count", 1)),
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
        ("experts_block", "hfq_experts_block", interface.CExpertsBlock),
        ("quant_gmm", "hfq_grouped_matmul", interface.CGroupedMatmul),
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

    spoil("hfq_project", edited(interface.CProduct, drop_bias))
    assert_fault(request_for("linear"))


def test_a_broken_block_warns_and_runs_on_the_sound_kernels(spoil):
    arguments = selfcheck.sample_arguments(
        "experts_block", request_for("experts").layout, torch.float32, 4
    )
    expected = experts_block(*arguments, "torch")
    spoil(*FAULTS["experts_block"])
    with pytest.warns(UserWarning, match="'native' backend's slower, unfused kernels.*differs"):
        assert relative_error(experts_block(*arguments, "native"), expected) < 1e-5


def test_a_library_that_misreads_compact_scales_is_passed_over(spoil):
    def with_other_zeros(product):
        product.weight.zeros = product.weight.scales  # which is the longer tensor

    spoil("hfq_project", edited(interface.CProduct, with_other_zeros))
    assert_fault(request_for("linear", fmt=compact()))


def test_a_kernel_is_checked_once_for_each_format_and_dtype(spoil):
    calls = []
    spoil("hfq_project", lambda product: calls.append(product) or [product])
    for rows, columns in ((8, 64), (4096, 4096)):
        choose.choose(Request("linear", CPU, torch.float32, rows, Layout(INT4, rows, columns)))
    assert len(calls) == len(OPERATIONS["linear"].checked_tokens)
    choose.choose(request_for("linear", torch.bfloat16))
    choose.choose(request_for("linear", fmt=Format.of("int8")))
    assert len(calls) == 3 * len(OPERATIONS["linear"].checked_tokens)


@pytest.mark.parametrize("op", [*FAULTS, *FUSED])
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
    formats = [*map(Format.of, FAMILIES), Format.of("int4", activations="int8"), compact()]
    for fmt in formats:
        assert choose.choose(request_for("experts_block", dtype, fmt), "native").passed_over == {}


def cleared(position, path, tokens=range(4096)):
    """A change that zeroes one field of the struct at `position`, in calls of so many tokens."""

    def change(*arguments):
        *parents, field = path.split(".")
        given = arguments[position]
        struct = given[0] if isinstance(given, ctypes.Array) else given
        if arguments[0].tokens in tokens:
            setattr(functools.reduce(getattr, parents, struct), field, 0)
        return arguments

    return change


FUSED_FAULTS = [
    ("pre_norm", 1, "offset"),
    ("post_norm", 1, "offset"),
    ("float_linear", 1, "bias.data"),
    ("projections", 1, "weight.column_scale"),
    *(("rotary_append", 1, path) for path in ("rotates", "key_norm.weight.data")),
    *(("attention", 3, path) for path in ("soft_cap", "sinks.data")),
    *(("attention", 4, path) for path in ("mask.data", "is_causal")),
    ("attention", 4, "is_causal", range(17, 4096)),
    *(("coded_attention", 5, "coded.head_stride", each) for each in (range(17), range(17, 4096))),
    ("coded_attention", 4, "mask.data"),
    ("gated_mlp", 1, "down.bias.data"),
    *(("moe_block", 1, f"router.{each}") for each in ("normalizes", "uses_sigmoid")),
    *(("moe_block", 1, f"router.{each}") for each in ("choice_bias.data", "groups")),
    *(("moe_block", 1, path) for path in ("experts.slope", "shared_gate.weight.layout")),
    *(("decoder_layers", 1, f"scoring.{each}") for each in ("soft_cap", "sinks.data")),
    *(("decoder_layers", 1, path) for path in ("after_mlp.offset", "heads.rotates")),
    ("decoder_layers", 1, "scoring.scale", range(17)),
    ("decoder_layers", 1, "scoring.scale", range(17, 4096)),
]


@pytest.mark.parametrize("fault", FUSED_FAULTS, ids=str)
def test_a_broken_fused_kernel_is_not_used(fault, spoil):
    """The check is most lenient in bfloat16."""
    op, *where = fault
    shared = {"float_linear": "projections", "coded_attention": "attention"}
    spoil(f"hfq_{shared.get(op, op)}", cleared(*where))
    assert_fault(request_for(op, torch.bfloat16))


def test_layers_with_experts_are_not_fused_if_routing_is_broken(spoil):
    x, layers, *_ = Maker(0, torch.float32).layers_call(1, 1)
    spoil("hfq_moe_block", cleared(1, "router.normalizes"))
    assert FusedLayers(layers[:1], x, "auto").backend == "native"
    with pytest.warns(UserWarning, match="moe_block kernel differs"), pytest.raises(NotFusable):
        FusedLayers(layers, x, "auto")


def samples_of(op, dtype):
    row = OPERATIONS[op]
    for tokens, settings in itertools.product(row.checked_tokens, [{}, *row.variants]):
        yield selfcheck.sample_arguments(op, None, dtype, tokens, **settings)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("isa", bindings.runnable_builds())
def test_every_sound_build_passes_the_fused_checks(isa, dtype, monkeypatch):
    library = bindings.Library(isa, bindings.open_library(bindings.runnable_builds()[isa]))
    monkeypatch.setattr(bindings, "load", lambda: library)
    for op in FUSED:
        assert choose.choose(request_for(op, dtype), "native").passed_over == {}


def test_no_rounding_can_change_the_experts_that_the_sample_picks():
    for x, moe, _ in samples_of("moe_block", torch.bfloat16):
        picked = exact_blocks.routing(x, moe.router) > 0
        assert picked.any(0).sum() > moe.router.top_k
        for _ in range(20):
            shaken = x + (torch.rand(x.shape) - 0.5) / 4
            assert torch.equal(exact_blocks.routing(shaken, moe.router) > 0, picked)


@pytest.mark.parametrize("op", ["projections", "gated_mlp", "moe_block", "decoder_layers"])
def test_the_check_has_room_for_bfloat16_instructions(op, monkeypatch):
    """Those round both sides of a packed product. This imitates them, for any processor."""

    def rounded_linear(x, weight, bias):
        return blocks.float_linear(x.bfloat16().to(x.dtype), weight.decode().bfloat16(), bias)

    def kernel(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(matmul, "linear", rounded_linear)
            return OPERATIONS[op].reference(*arguments)

    allowed, request = selfcheck._tolerance(torch.bfloat16), request_for(op, torch.bfloat16)
    for arguments in samples_of(op, torch.bfloat16):
        monkeypatch.setattr(selfcheck, "_tolerance", lambda dtype: allowed / 2)
        assert selfcheck.disagreement(request, kernel, arguments) is None
        monkeypatch.setattr(selfcheck, "_tolerance", lambda dtype: 1e-4)
        assert selfcheck.disagreement(request, kernel, arguments)  # the imitation did round
