"""Products, on every backend, against the float64 product with the decoded weight."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_quant_kernels import Request
from hf_quant_kernels.choose import forget_choices
from hf_quant_kernels.formats import FAMILIES, Format, Layout
from hf_quant_kernels.formats.weight import as_bytes
from hf_quant_kernels.gates import GATES
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.ops.microscaling import quant_dequant_mxfp6
from hf_quant_kernels.ops.product import experts, linear
from hf_quant_kernels.samples import random_weight
from hf_quant_kernels.triton import tiles
from support.backends import BACKENDS, DTYPES, compact, on, relative_error, tolerance

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
INT4 = Format.of("int4", column_scale=True)


def make(fmt, *shape, seed=0):
    return random_weight(Layout(fmt, *shape), torch.Generator().manual_seed(seed))


def exact_linear(x, weight, bias=None):
    matrix, wide = weight.decode().double(), x.double()
    if weight.layout.format.activations == "int8":
        column_scale = weight.float_column_scale()
        column_scale = torch.ones(x.shape[-1]) if column_scale is None else column_scale
        scaled = x.float() * column_scale
        step = scaled.abs().amax(-1, keepdim=True) / 127
        wide = (scaled / step).round().nan_to_num().double() * step / column_scale
    return wide @ matrix.T + (0 if bias is None else bias.double())


def exact_experts(x, weight, ids, bias=None):
    out = torch.zeros(*ids.shape, weight.layout.rows, dtype=torch.float64)
    for expert in range(weight.layout.experts):
        rows = exact_linear(x, weight.expert(expert), None if bias is None else bias[expert])
        out = out + (ids == expert).unsqueeze(-1) * rows.unsqueeze(1)
    return out


def run(function, backend, *arguments):
    return function(*(on(backend, each) for each in arguments), backend=backend)


@st.composite
def formats(draw, weights):
    family = FAMILIES[weights]
    if family.is_fixed:
        return Format.of(weights)
    integer = not family.element.is_float
    return Format(
        weights,
        draw(st.sampled_from([-1, 16, 32, 64, 96, 128, 256])),
        draw(st.booleans()) if integer else True,
        draw(st.sampled_from(["float16", "bfloat16", "float32"])),
        draw(st.booleans()),
        draw(st.sampled_from([None, "int8"])) if integer else None,
    )


@pytest.mark.parametrize(
    "fmt",
    [
        *(compact(f"int{bits}") for bits in (2, 3, 4, 5, 6, 8)),
        *(compact("int2", 16), compact("int4", 64), compact("int4", 96), compact("int8", 256)),
        *(compact("int3", 16, activations="int8"), compact("int8", activations="int8")),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_compact_scales(fmt, dtype, backend):
    """Most of these formats have an odd number of groups in 272 columns."""
    weight, bias = make(fmt, 9, 272, 2), torch.randn(2, 9).to(dtype)
    x, ids = torch.randn(5, 272).to(dtype), torch.randint(2, (5, 2))
    for rows in (x[:1], x):
        arguments = rows, weight.expert(1), bias[1]
        out = run(linear, backend, *arguments)
        assert relative_error(out, exact_linear(*arguments)) < tolerance(dtype)
    out = run(experts, backend, x, weight, ids, bias)
    assert relative_error(out, exact_experts(x, weight, ids, bias)) < tolerance(dtype)


@pytest.mark.parametrize("weights", FAMILIES)
def test_ragged_products(weights, backend):
    @settings(max_examples=4 if backend == "triton" else 40)  # the interpreter is slow
    @given(st.data(), st.sampled_from(DTYPES), st.integers(0, 99))
    def check(data, dtype, seed):
        fmt = data.draw(formats(weights))
        rows, columns = data.draw(st.integers(5, 110)), data.draw(st.integers(5, 330))
        tokens = data.draw(st.sampled_from([1, 2, 3, 4, 7, 17, 101]))
        torch.manual_seed(seed)
        weight = make(fmt, rows, columns, 3, seed=seed)
        x, bias = torch.randn(tokens, columns).to(dtype), torch.randn(3, rows).to(dtype)
        out = run(linear, backend, x, weight.expert(2), bias[2])
        assert out.dtype == dtype
        assert relative_error(out, exact_linear(x, weight.expert(2), bias[2])) < tolerance(dtype)
        ids = torch.randint(3, (tokens, 2))
        out = run(experts, backend, x, weight, ids, bias)
        assert relative_error(out, exact_experts(x, weight, ids, bias)) < tolerance(dtype)

    check()


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(
    "fmt",
    [
        *(Format.of("int4", size, column_scale=True) for size in (16, 32, 64, 128, 256, -1)),
        Format.of("int6", 192),
        Format.of("int4", column_scale=True, activations="int8"),
        Format.of("int8", column_scale=True, activations="int8"),
        Format.of("int8", symmetric=False, activations="int8"),
        compact(),
        compact("int6", 192),
        compact(activations="int8"),
    ],
    ids=str,
)
def test_long_rows(fmt, tokens, backend):
    weight, x = make(fmt, 9, 2200), torch.randn(tokens, 2200)
    assert relative_error(run(linear, backend, x, weight), exact_linear(x, weight)) < 1e-5


@pytest.mark.parametrize("weights", ["int4", "int6", "int8"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_extreme_integer_products_do_not_saturate(weights, symmetric, backend):
    weight = make(Format.of(weights, symmetric=symmetric, activations="int8"), 4, 512)
    weight.qweight[:2], weight.qweight[2:] = -1, -0x7F7F7F80  # every bit; each byte's top bit
    x = torch.tensor([[1.0], [-1.0], [1.0]]).expand(3, 512)
    assert relative_error(run(linear, backend, x, weight), exact_linear(x, weight)) < 1e-5


@pytest.mark.parametrize(("symmetric", "columns"), [(True, 140_000), (False, 70_000)])
def test_int8_rows_whose_sums_exceed_int32(symmetric, columns, backend):
    weight = make(Format.of("int8", symmetric=symmetric, activations="int8"), 2, columns)
    if backend == "triton" and not torch.cuda.is_available():
        # The interpreter needs half a minute for these rows, so check only the choice of kernel.
        request = Request("linear", torch.device("cpu"), torch.float32, 1, weight.layout)
        assert tiles.plan_for(request, tiles.INTERPRETER).kernel == "many_rows"
        return
    weight.qweight.fill_(0x7F7F7F7F if symmetric else -1)  # the largest code
    x = torch.ones(1, columns)
    # Thousands of equal terms are added in float32, and their rounding errors do not cancel.
    assert relative_error(run(linear, backend, x, weight), exact_linear(x, weight)) < 1e-3


def test_mx_activations_are_rounded_first(backend):
    weight, x = make(Format.of("mxfp4", activations="mxfp6_e2m3"), 9, 80), torch.randn(3, 80)
    expected = exact_linear(quant_dequant_mxfp6(x, "fp6_e2m3"), weight)
    assert relative_error(run(linear, backend, x, weight), expected) < 1e-5


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x[0, 0, 0, :70],
        lambda x: x[..., :70],
        lambda x: x[0, :, :, ::2].transpose(0, 1),
        lambda x: x[0, 0, :, 3:73].T.contiguous().T,
        lambda x: x[:0, ..., :70],
    ],
    ids=["1d", "4d", "strided", "transposed", "empty"],
)
def test_any_rank_and_strides(arrange, backend):
    weight, x = make(INT4, 9, 70), arrange(torch.randn(2, 2, 3, 140))
    assert relative_error(run(linear, backend, x, weight), exact_linear(x, weight)) < 1e-5


@pytest.mark.parametrize("copies", [3, 103])
def test_equal_rows_give_equal_results(copies, backend):
    out = run(linear, backend, torch.randn(1, 200).expand(copies, -1), make(INT4, 50, 200))
    assert torch.equal(out, out[:1].expand_as(out))


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e5), (torch.float16, 5e4)])
def test_large_activations_stay_finite(dtype, size, activations, tokens, backend):
    weight = make(Format.of("int4", column_scale=True, activations=activations), 8, 128)
    weight = weight._replace(scales=as_bytes(torch.full((8, 2), 2e-4).half()))
    x = ((torch.rand(tokens, 128) * 0.4 + 0.6) * size).to(dtype)
    assert relative_error(run(linear, backend, x, weight), exact_linear(x, weight)) < tolerance(
        dtype
    )


@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_zero_and_non_finite_rows_keep_to_themselves(weights, activations, backend):
    weight, x = make(Format.of(weights, activations=activations), 8, 96), torch.randn(4, 96)
    x[0], x[1, 5], x[2, 90] = 0, torch.nan, torch.inf
    out = run(linear, backend, x, weight).cpu()
    assert not out[0].any()
    assert not out[1:3].isfinite().any()
    assert relative_error(out[3], exact_linear(x[3], weight)) < 1e-5


@pytest.mark.parametrize("tokens", [1, 70])
def test_ids_outside_the_stack_give_zeros(tokens, backend):
    weight, x, bias = make(INT4, 9, 64, 4), torch.randn(tokens, 64), torch.randn(4, 9)
    ids = torch.tensor([[-1, 2, 4, 2**40 + 1]]).expand(tokens, -1)
    out = run(experts, backend, x, weight, ids, bias)
    assert not out[:, [0, 2, 3]].any()
    assert relative_error(out, exact_experts(x, weight, ids, bias)) < 1e-5


@pytest.mark.parametrize("tokens", [0, 1, 37])
@pytest.mark.parametrize(
    ("gate", "down_format"),
    [
        *((gate, INT4) for gate in GATES),
        ("silu", Format.of("int4", -1, True, "float32")),
        ("silu", Format.of("int6")),
        ("silu", compact()),
    ],
    ids=str,
)
def test_an_experts_block(gate, down_format, tokens, backend):
    up_format = down_format if down_format.is_compact else INT4
    up, down = make(up_format, 2 * 44, 72, 5), make(down_format, 72, 44, 5)
    x, ids, routing = torch.randn(tokens, 72), torch.randint(6, (tokens, 3)), torch.rand(tokens, 3)
    gates, values = exact_experts(x, up, ids).flatten(0, 1).chunk(2, -1)
    rows = exact_experts(GATES[gate].function(gates) * values, down, ids.view(-1, 1)).view(
        tokens, 3, 72
    )
    out = run(experts_block, backend, x, up, down, ids, routing, gate)
    assert relative_error(out, (rows * routing.unsqueeze(-1)).sum(1)) < 1e-5


def test_an_unknown_gate_is_named(backend):
    up, down, ids = make(INT4, 8, 64, 2), make(INT4, 64, 4, 2), torch.zeros(1, 1, dtype=torch.long)
    with pytest.raises(ValueError, match=r"Invalid gate: 'swish'.*'silu'"):
        run(experts_block, backend, torch.ones(1, 64), up, down, ids, torch.ones(1, 1), "swish")


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("fmt", [INT4, compact()], ids=str)
def test_gradients_reach_the_input_and_the_bias(fmt, stacked, backend):
    weight, ids = make(fmt, 21, 70, 3), torch.randint(4, (6, 2))
    x, bias = torch.randn(6, 70, requires_grad=True), torch.randn(3, 21, requires_grad=True)
    if stacked:
        out, exact = (
            run(experts, backend, x, weight, ids, bias),
            exact_experts(x, weight, ids, bias),
        )
    else:
        arguments = x.view(2, 3, 70), weight.expert(1), bias[1]
        out, exact = run(linear, backend, *arguments), exact_linear(*arguments)
    out *= 2  # models write into their layers' results
    grad = torch.randn_like(exact)
    actual = torch.autograd.grad(out, (x, bias), on(backend, grad.float()))
    for ours, theirs in zip(actual, torch.autograd.grad(exact * 2, (x, bias), grad), strict=True):
        assert relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activations", [None, "int8", "mxfp4"])
def test_a_repeated_call_reads_its_own_arguments(activations, dtype, backend):
    """A call like an earlier one may take a quicker path, which must remember no tensor."""
    fmt = Format.of("int4", column_scale=True, activations=activations)
    for seed in range(1 if backend == "triton" else 4):
        up, down = make(fmt, 24, 70, 3, seed=seed), make(fmt, 70, 12, 3, seed=seed)
        x = torch.randn(1, 2, 140).to(dtype)[..., ::2]
        x = x.contiguous() if seed != 2 else x
        bias = [None, torch.randn(24).to(dtype), None, torch.randn(24)][seed]
        block = x[0], up, down, torch.randint(3, (2, 2)), torch.rand(2, 2).to(dtype), "silu"
        calls = [(linear, x, up.expert(0), bias), (experts_block, *block)]
        repeated = [run(function, backend, *arguments) for function, *arguments in calls]
        assert repeated[0].shape == (1, 2, 24)
        forget_choices()
        for out, (function, *arguments) in zip(repeated, calls, strict=True):
            assert torch.equal(out, run(function, backend, *arguments))
    cut = up.expert(0)._replace(scales=up.scales[0, :8])
    with pytest.raises(ValueError, match=r"scales is torch.uint8 \(8, 4\)"):
        run(linear, backend, x, cut)
