"""What the fused operations refuse, and which backend runs those that they accept."""

import pytest
import torch

from hf_quant_kernels import Format, Implementation, choose, register_implementation
from hf_quant_kernels.blocks import (
    CacheSpan,
    DecoderLayer,
    Heads,
    KeyValueBuffer,
    Mlp,
    Moe,
    Norm,
    Positions,
    Projection,
    Router,
    Scoring,
)
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.ops import few_rows
from hf_quant_kernels.ops.block_checks import NotFusable
from hf_quant_kernels.ops.blocks import FusedFeedForward, FusedLayers
from hf_quant_kernels.reference.blocks import STEPS
from support import exact_blocks as exact
from support.backends import DTYPES, relative_error, tolerance
from support.random_blocks import Maker

ones = torch.ones
WIDTH = 12
X = ones(2, 3, WIDTH)


class Subclass(torch.Tensor):
    pass


def matrix(*shape):
    return Projection(ones(shape))


def packed(*shape, fmt=None):
    return Maker(0, torch.float32, [fmt or Format.of("int4")]).projection(*shape)


def norm(*shape):
    return Norm(ones(shape), 1e-6)


MLP = Mlp((matrix(5, WIDTH), packed(5, WIDTH)), matrix(WIDTH, 5), "silu")
EXPERTS = Mlp((packed(10, WIDTH, 6),), matrix(6, WIDTH, 5), "silu")
MOE = Moe(Router(matrix(6, WIDTH), 2, True), EXPERTS, MLP, matrix(1, WIDTH))
QKV = matrix(16, WIDTH), matrix(8, WIDTH), matrix(8, WIDTH)
LAYER = DecoderLayer(
    None, QKV, Heads(4, 2, 4), Scoring(1), matrix(WIDTH, 16), None, None, MOE, None
)


def replaced(block, path, value):
    field, _, rest = path.partition(".")
    return block._replace(
        **{field: replaced(getattr(block, field), rest, value) if rest else value}
    )


def case_name(value):
    return value if isinstance(value, str) else ""


@pytest.fixture(autouse=True)
def fresh_chooser(monkeypatch):
    monkeypatch.setattr(choose, "_implementations", list(choose._implementations))
    choose.forget_choices()
    yield
    choose.forget_choices()


def test_the_blocks_that_other_tests_spoil_are_sound():
    assert FusedLayers([LAYER], X, "auto").backend == "native"
    assert FusedFeedForward(MOE, X, "auto").backend == "native"


MISFITS = [
    ("qkv", (matrix(16, WIDTH), matrix(16, WIDTH))),
    ("qkv", (matrix(31, WIDTH),)),
    ("qkv", (matrix(32, WIDTH + 1),)),
    ("qkv", (packed(32, WIDTH, 1),)),
    ("output", matrix(WIDTH + 1, 16)),
    ("output", packed(WIDTH, 15)),
    ("output", matrix(16)),
    ("output.bias", ones(WIDTH - 1)),
    ("heads", Heads(4, 0, 4)),
    ("heads", Heads(2, 3, 4)),
    ("heads.size", 0),
    ("heads.query_norm", norm(8)),
    ("heads.key_norm", norm(16)),
    ("heads.key_norm", norm(2, 4)),
    ("scoring.sinks", ones(2)),
    *(
        (name, norm(WIDTH // 2))
        for name in DecoderLayer._fields
        if name.startswith(("before", "after"))
    ),
    ("mlp", MLP._replace(down=matrix(WIDTH, 4))),
    ("mlp.shared.up", ()),
    ("mlp.shared.up", (matrix(11, WIDTH),)),
    ("mlp.shared.up", (matrix(4, WIDTH), matrix(3, WIDTH), matrix(3, WIDTH))),
    ("mlp.shared.down", matrix(WIDTH - 1, 5)),
    ("mlp.shared_gate", matrix(2, WIDTH)),
    ("mlp.experts.up", (matrix(10, WIDTH),)),
    ("mlp.experts.down", packed(WIDTH, 5, 5)),
    ("mlp.experts.down.bias", ones(WIDTH)),
    ("mlp.router.projection", matrix(7, WIDTH)),
    ("mlp.router.projection", matrix(6, WIDTH - 1)),
    ("mlp.router.choice_bias", ones(5)),
    *(("mlp.router.top_k", count) for count in (0, 7)),
    *(("mlp.router.top_groups", count) for count in (0, 2)),
    *(("mlp.router.groups", count) for count in (0, 4)),
    ("mlp.router", MOE.router._replace(groups=3, top_k=3)),
    ("mlp.router", MOE.router._replace(groups=6, top_groups=2)),
]


def assert_refused(path, value, reason):
    layer = replaced(LAYER, path, value)
    with pytest.raises(NotFusable, match=reason):
        FusedLayers([LAYER, layer], X, "auto")
    if path.startswith("mlp"):
        with pytest.raises(NotFusable, match=reason):
            FusedFeedForward(layer.mlp, X, "auto")


@pytest.mark.parametrize(("path", "value"), MISFITS, ids=case_name)
def test_shapes_that_do_not_fit_are_refused(path, value):
    assert_refused(path, value, "do not fit together")


def without_storage(tensor):
    tensor.untyped_storage().resize_(0)  # as sharded training does between uses
    return tensor


UNREADABLE = {
    "float64": torch.Tensor.double,
    "integer": torch.Tensor.int,
    "meta": lambda tensor: tensor.to("meta"),
    "subclass": lambda tensor: tensor.as_subclass(Subclass),
    "sparse": torch.Tensor.to_sparse,
    "strided": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize(
    "spoil", [*UNREADABLE.values(), without_storage], ids=[*UNREADABLE, "freed"]
)
def test_tensors_that_a_kernel_cannot_read_are_refused(spoil):
    reason = "not a plain, contiguous float tensor"
    assert_refused("mlp.shared.down.weight", spoil(ones(WIDTH, 5)), reason)
    assert_refused("mlp.router.choice_bias", spoil(ones(6)), reason)
    assert_refused("after_mlp", Norm(spoil(ones(WIDTH)), 1e-6), reason)


def test_other_blocks_that_no_kernel_can_run_are_refused():
    down = packed(WIDTH, 5)
    assert_refused("mlp.shared.down", replaced(down, "weight.scales", ones(1)), "cannot be read")
    assert_refused("mlp.experts.gate", "mish", "activation function 'mish'")
    emulated = packed(WIDTH, 5, fmt=Format.of("mxfp4", activations="mxfp4"))
    assert_refused("mlp.shared.down", emulated, "MX activations")
    with pytest.raises(NotFusable, match="only PyTorch can run gated_mlp"):
        FusedFeedForward(MLP, X, "torch")
    with pytest.raises(NotFusable, match=r"'native' cannot run decoder_layers in torch.float64"):
        FusedLayers([LAYER], X.double(), "native")


WRONG_INPUTS = [X[:0], X[:, :0], X[..., 1:], X.half(), X.to("meta")]


@pytest.mark.parametrize("x", WRONG_INPUTS)
def test_a_block_refuses_an_input_that_it_was_not_prepared_for(x):
    with pytest.raises(NotFusable, match="the input is empty, or not of the kind"):
        FusedFeedForward(MOE, X, "auto")(x)


KIND = LAYER.buffer_kind(2, X.dtype, X.device)
WRONG_KINDS = [{"batch": 1}, {"heads": 1}, {"value_size": 2}, {"dtype": torch.float16}]
WRONG_MASKS = [
    *(ones(shape) for shape in [(2, 5), (2, 1, 3, 4), (2, 1, 3, 1), (3, 1, 3, 5), (2, 1, 2, 5)]),
    *(spoil(ones(2, 1, 3, 5)) for spoil in UNREADABLE.values()),
    {"full_attention": None},
]
WRONG_CALLS = [
    *(("x", x, "input") for x in WRONG_INPUTS),
    *(("span.buffer", KeyValueBuffer.empty(KIND._replace(**c), 8), "cache") for c in WRONG_KINDS),
    *(("span.first", first, "cache") for first in (-1, 4)),
    ("span.end", 9, "cache"),
    *(("where.sin", ones(shape), "rotary") for shape in [(3, 4), (1, 2, 4), (3, 3, 4), (1, 3, 2)]),
    *(("where.cos", spoil(ones(1, 3, 4)), "rotary") for spoil in UNREADABLE.values()),
    *(("where", Positions(*ones(2, 1, 3, size), None, True), "rotary") for size in (3, 6)),
    *(("where.mask", mask, "mask") for mask in [*WRONG_MASKS, ones(2, 4, 3, 5)]),
]


@pytest.mark.parametrize(("path", "value", "reason"), WRONG_CALLS, ids=case_name)
def test_a_call_that_does_not_fit_is_refused_before_anything_is_written(path, value, reason):
    fused, buffer = FusedLayers([LAYER, LAYER], X, "auto"), KeyValueBuffer.empty(KIND, 8)
    buffer.keys.zero_()
    sound = {
        "x": X,
        "where": Positions(*ones(2, 1, 3, 4), None, True),
        "span": CacheSpan(buffer, 1, 6),
    }
    name, _, field = path.partition(".")
    spoiled = sound | {name: replaced(sound[name], field, value) if field else value}
    with pytest.raises(NotFusable, match=reason):
        fused(spoiled["x"], [sound["where"], spoiled["where"]], [sound["span"], spoiled["span"]])
    assert not buffer.keys.any()
    fused(X, [sound["where"]] * 2, [sound["span"]] * 2)
    assert buffer.keys.any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_prepared_block_takes_any_strides_and_sees_weights_edited_in_place(dtype):
    make = Maker(0, dtype, [None])
    block, x = make.mlp(WIDTH), make.normal(WIDTH, 3, 2).permute(2, 1, 0)
    fused = FusedFeedForward(block, x, "native")
    for _ in range(2):
        assert relative_error(fused(x), exact.gated_mlp(x, block)) < tolerance(dtype)
        block.down.weight.neg_()


class Other(Implementation):
    """Another package's backend, which runs the reference and notes each call."""

    name = "other"

    def __init__(self, *operations, rank=250):
        self.operations, self.rank, self.calls = operations or None, rank, []
        register_implementation(self)

    def refusal(self, request):
        return None

    def kernel(self, request):
        def run(*arguments):
            self.calls.append(request.op)
            return OPERATIONS[request.op].reference(*arguments)

        return run


def check_layers(backend, dtype=torch.float32, tokens=3):
    x, layers, positions, spans = Maker(1, dtype).layers_call(2, tokens)
    expected, _ = exact.decoder_layers(x, layers, positions, spans)
    out = FusedLayers(layers, x, backend)(x, positions, spans)
    assert relative_error(out, expected) < 2 * tolerance(dtype)


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float32, 20), (torch.bfloat16, 3)], ids=str)
@pytest.mark.parametrize("step", STEPS)
def test_a_better_backend_runs_the_one_step_that_it_has(step, dtype, tokens):
    other = Other(step)
    check_layers("native", dtype, tokens)
    assert not other.calls
    check_layers("auto", dtype, tokens)
    assert set(other.calls) == {step}


def test_a_better_backend_can_run_whole_layers():
    other = Other("decoder_layers", "linear", "experts")
    check_layers("auto")
    assert other.calls == ["decoder_layers"]


def test_a_worse_backend_runs_nothing():
    other = Other(*STEPS, "linear", rank=150)
    check_layers("auto")
    assert not other.calls


@pytest.mark.parametrize("operations", [(), ("linear",), ("experts",)], ids=str)
def test_a_better_backend_for_the_products_stops_the_fusion(operations):
    Other(*operations)
    assert_refused("mlp", MOE, "the 'other' backend runs its products")
    assert FusedFeedForward(MOE, X, "native").backend == "native"


def attention_call(dtype=torch.float32):
    make = Maker(0, dtype)
    query, keys, values = (
        make.strided(2, 4, 3, 8),
        make.strided(2, 2, 5, 8),
        make.strided(2, 2, 5, 6),
    )
    names = "query", "keys", "values", "mask", "is_causal", "scoring"
    arguments = query, keys, values, make.mask(2, 4, 3, 5), True, Scoring(0.3, 2.0, ones(4))
    return dict(zip(names, arguments, strict=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_stand_ins_serve_a_few_rows(dtype):
    call = attention_call(dtype)
    out = few_rows.attention(**call, backend="auto")
    assert relative_error(out, exact.attention(**call)) < tolerance(dtype)
    weight, bias = torch.randn(7, 9).to(dtype), torch.randn(7).to(dtype)
    for x in (torch.randn(9), torch.randn(16, 9), torch.randn(9, 3, 2).permute(2, 1, 0)):
        out = few_rows.float_linear(x.to(dtype), weight, bias, "auto")
        expected = exact.projections(x.to(dtype), [Projection(weight, bias)])
        assert relative_error(out, expected) < tolerance(dtype)


def each_spoiled(name, *shape):
    spoils = [*UNREADABLE.values(), torch.Tensor.half, torch.Tensor.requires_grad_]
    return [{name: spoil(ones(shape))} for spoil in spoils]


@pytest.mark.parametrize(
    "changes",
    [
        *each_spoiled("query", 2, 4, 3, 8),
        *each_spoiled("keys", 2, 2, 5, 8),
        *each_spoiled("values", 2, 2, 5, 6),
        *({"query": ones(s)} for s in [(4, 3, 8), (1, 4, 3, 8), (2, 4, 3, 7), (2, 4, 0, 8)]),
        {"query": ones(2, 3, 3, 8), "mask": None, "scoring": Scoring(1)},
        {"query": ones(2, 4, 6, 8), "mask": None},
        {"query": ones(2, 4, 17, 8), "mask": None, "is_causal": False},
        {"keys": ones(2, 5, 8)},
        {"keys": ones(2, 0, 5, 8), "values": ones(2, 0, 5, 6)},
        *({"values": ones(shape)} for shape in [(2, 2, 4, 6), (2, 1, 5, 6), (2, 2, 5, 0)]),
        *({"mask": mask} for mask in [*WRONG_MASKS, ones(2, 2, 3, 5)]),
        *({"scoring": Scoring(1, None, s)} for s in [ones(2), ones(4).double(), ones(8)[::2]]),
        {"backend": "torch"},
    ],
    ids=",".join,
)
def test_attention_leaves_other_calls_to_pytorch(changes):
    assert few_rows.attention(**{**attention_call(), "backend": "auto", **changes}) is None


@pytest.mark.parametrize(
    "changes",
    [
        *each_spoiled("weight", 7, 9),
        *each_spoiled("bias", 7),
        *(
            {"x": x}
            for x in [ones(()), ones(0, 9), ones(17, 9), ones(2, 8), ones(2, 9).to_sparse()]
        ),
        *({"weight": weight} for weight in [ones(9), ones(7, 10)[:, :9]]),
        {"bias": ones(1)},
        {"backend": "torch"},
    ],
    ids=",".join,
)
def test_float_linear_leaves_other_calls_to_pytorch(changes):
    call = {"x": ones(2, 9), "weight": ones(7, 9), "bias": ones(7), "backend": "auto"}
    assert few_rows.float_linear(**call | changes) is None


def test_the_stand_ins_leave_autocast_to_pytorch():
    with torch.autocast("cpu"):
        assert few_rows.float_linear(ones(2, 9), ones(7, 9), None, "auto") is None
        assert few_rows.attention(**attention_call(), backend="auto") is None


def test_the_stand_ins_follow_a_backend_that_is_registered_later():
    few_rows.attention(**attention_call(), backend="auto")
    other = Other("attention")
    few_rows.attention(**attention_call(), backend="auto")
    assert other.calls == ["attention"]
