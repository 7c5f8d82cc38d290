"""Handing many tokens to PyTorch's matrix product."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hf_quant_kernels import Format, Layout, Request, choose, native
from hf_quant_kernels.blocks import Mlp, Moe, Projection, Router
from hf_quant_kernels.native import handover
from hf_quant_kernels.native.handover import Handover, on_this_machine
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.ops.block_checks import NotFusable
from hf_quant_kernels.ops.blocks import FusedFeedForward
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.samples import random_weight
from hf_quant_kernels.selfcheck import sample_arguments
from support.backends import DTYPES, compact, relative_error, tolerance
from support.random_blocks import BUILDS

CPU, KEPT, PANEL_ROWS, COLUMNS = torch.device("cpu"), 64, 20, 200
FLOAT32, BFLOAT16, FLOAT16 = DTYPES
ZEN_3 = {"amd": True, "avx2": True}
ZEN_4 = {**ZEN_3, "avx512_f": True, "avx512_bf16": True}
SKYLAKE = {"amd": False, "avx2": True, "avx512_f": True}
WITH_AMX = {**SKYLAKE, "amx_bf16": True}
ARM = {"amd": False, "neon": True}


@pytest.mark.parametrize(
    ("isa", "has", "system", "products"),
    [
        ("avx2", ZEN_3, "linux", (None, None)),
        ("avx512_bf16", ZEN_4, "linux", (None, None)),
        ("avx512_no_vnni", SKYLAKE, "linux", (None, None)),
        ("amx", WITH_AMX, "linux", (None, None)),
        ("baseline", {"amd": False}, "linux", (None, None)),
        ("neon_dot", ARM, "linux", (None, None)),
        ("avx512", {**SKYLAKE, "avx512_bf16": True}, "linux", (None, None)),
        ("avx2", ZEN_4, "linux", (None, BFLOAT16)),
        ("avx512", ZEN_4, "linux", (None, BFLOAT16)),
        ("baseline", ZEN_3, "linux", (FLOAT32, FLOAT32)),
        ("avx2", SKYLAKE, "linux", (FLOAT32, FLOAT32)),
        ("avx512", WITH_AMX, "linux", (None, BFLOAT16)),
        ("neon_dot", {**ARM, "bf16": True}, "linux", (None, BFLOAT16)),
        ("neon_dot", {**ARM, "bf16": True}, "darwin", (FLOAT32, FLOAT32)),
    ],
)
def test_only_a_build_that_lacks_the_processors_instructions_hands_over(isa, has, system, products):
    rules = [handover.rule(isa, dtype, has, system) for dtype in (FLOAT32, BFLOAT16, FLOAT16)]
    assert [rule and rule.dtype for rule in rules] == [*products, products[0]]
    for rule in filter(None, rules):
        assert choose.size_class(rule.most_kept_tokens) == rule.most_kept_tokens
        assert rule.most_kept_tokens >= handover.ALWAYS_KEPT_TOKENS


@pytest.mark.skipif("avx2" not in BUILDS, reason="needs a processor with AVX2")
def test_the_rule_sees_this_processors_features():
    assert on_this_machine("baseline", FLOAT32).dtype is FLOAT32


def test_bfloat16_is_not_handed_to_a_pytorch_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {**ARM, "bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(handover.sys, "platform", "linux")
    assert on_this_machine.__wrapped__("neon_dot", BFLOAT16) is None


@pytest.fixture
def hand_over(monkeypatch):
    def in_dtype(dtype):
        monkeypatch.setattr(handover, "on_this_machine", lambda *_: Handover(dtype, KEPT))
        monkeypatch.setattr(handover, "PANEL_WEIGHTS", PANEL_ROWS * COLUMNS)
        choose.forget_choices()

    yield in_dtype
    choose.forget_choices()


class Products(TorchFunctionMode):
    """Records the tokens and the rows of each of PyTorch's products."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            self.sizes.append((len(args[0]), len(args[1])))
        return function(*args, **kwargs or {})


def run(op, layout, arguments, rows):
    """Compare the chosen kernel with the reference, and return the products that it handed over."""
    dtype = arguments[0].dtype
    kernel = choose.find_kernel(op, CPU, dtype, rows, layout, "native")
    with Products() as products:
        out = kernel(*arguments)
    assert out.dtype is dtype
    assert relative_error(out, OPERATIONS[op].reference(*arguments)) < tolerance(dtype)
    return products.sizes


@pytest.mark.parametrize(
    ("dtype", "product"), [*((dtype, FLOAT32) for dtype in DTYPES), (BFLOAT16, BFLOAT16)], ids=str
)
@pytest.mark.parametrize("fmt", [compact(), Format.of("mxfp4"), Format.of("int8")], ids=str)
def test_many_tokens_go_to_pytorch_a_panel_at_a_time(fmt, dtype, product, hand_over):
    hand_over(product)
    layout = Layout(fmt, 50, COLUMNS)
    for op in ("linear", "head"):
        assert run(op, layout, sample_arguments(op, layout, dtype, KEPT), KEPT) == []
        sizes = run(op, layout, sample_arguments(op, layout, dtype, 65), 65)
        assert sizes == [(65, PANEL_ROWS), (65, PANEL_ROWS), (65, 10)]


def test_int8_activations_stay_in_the_library(hand_over):
    hand_over(FLOAT32)
    layout = Layout(compact(activations="int8"), 50, COLUMNS)
    assert run("linear", layout, sample_arguments("linear", layout, FLOAT32, 99), 99) == []


def test_only_the_experts_with_many_tokens_go_to_pytorch(hand_over):
    hand_over(FLOAT32)
    layout = Layout(compact(), PANEL_ROWS, COLUMNS, 3)
    _, weight, _, bias = sample_arguments("experts", layout, FLOAT32, 4)
    ids = torch.tensor([2] * 130 + [0] * KEPT + [-1, 3])[torch.randperm(196)]
    arguments = torch.randn(98, COLUMNS), weight, ids, bias
    assert run("experts", layout, arguments, len(ids)) == [(130, PANEL_ROWS)]


def test_an_experts_block_runs_as_its_products(hand_over, monkeypatch):
    hand_over(FLOAT32)
    arguments = sample_arguments("experts_block", Layout(compact(), 64, COLUMNS, 2), FLOAT32, 200)
    monkeypatch.setattr(native.NativeKernels, "experts_block", None)
    expected = OPERATIONS["experts_block"].reference(*arguments)
    assert relative_error(experts_block(*arguments, "native"), expected) < tolerance(FLOAT32)


def test_a_stack_of_any_size_hands_over_once_its_experts_have_enough_tokens(hand_over):
    hand_over(FLOAT32)
    layout = Layout(compact(), 2, 32, 128)
    _, weight, _, bias = sample_arguments("experts", layout, FLOAT32, 4)
    for each, products in ((KEPT, 0), (KEPT + 1, 128)):
        ids = torch.arange(128).repeat(each)
        arguments = torch.randn(len(ids), 32), weight, ids, bias
        assert len(run("experts", layout, arguments, len(ids))) == products


def is_fused(block, tokens):
    try:
        return bool(FusedFeedForward(block, torch.empty(tokens, COLUMNS), "auto"))
    except NotFusable as reason:
        assert "faster alone" in str(reason)
        return False


def test_fusion_steps_aside_only_for_products_that_are_handed_over(hand_over):
    hand_over(FLOAT32)

    def projections(fmt, experts=None):
        shapes = (128, COLUMNS), (COLUMNS, 64)
        layouts = (Layout(fmt, *shape, experts) for shape in shapes)
        return [Projection(random_weight(each, torch.default_generator)) for each in layouts]

    up, down = projections(compact())
    assert is_fused(Mlp((up,), down, "silu"), KEPT)
    assert not is_fused(Mlp((up,), down, "silu"), KEPT + 1)
    up, down = projections(compact(activations="int8"))
    assert is_fused(Mlp((up,), down, "silu"), 9999)
    up, down = projections(compact(), experts=8)
    moe = Moe(
        Router(Projection(torch.randn(8, COLUMNS)), top_k=2, normalizes=True),
        Mlp((up,), down, "silu"),
    )
    assert is_fused(moe, 4 * KEPT) and not is_fused(moe, 4 * KEPT + 1)


def test_the_decoding_of_panels_is_checked_before_its_first_use(hand_over, monkeypatch):
    hand_over(FLOAT32)
    monkeypatch.setattr(native, "_first_use_check", native._first_use_check.__wrapped__)
    monkeypatch.setattr(native.NativeKernels, "decode_into", lambda self, out, *_: out.zero_())
    request = Request("linear", CPU, FLOAT32, 2 * KEPT, Layout(compact(), 50, COLUMNS))
    assert "dequantize kernel differs" in choose.choose(request).passed_over["native"]
