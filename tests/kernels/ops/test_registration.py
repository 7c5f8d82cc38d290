"""What every public operator owes to PyTorch's dispatcher and compiler."""

import inspect

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from hf_quant import ops

GMM = (
    "x, weight, scale, *, offset=None, per_token_scale=None, bias=None, group_list=None, "
    "output_dtype=None, act_type=0, group_list_type={}, backend='auto'"
)
SIGNATURES = {
    "dequant_mxfp4": "x, scale, float_dtype, *, backend='auto'",
    "dequant_mxfp6": "x, scale, float_dtype, quant_dtype, *, backend='auto'",
    "npu_quant_gmm": GMM.format(0),
    "npu_quant_gmm_v2": GMM.format(1),
    "quant_dequant_mxfp4": "x, scale_calculation_mode='even', *, backend='auto'",
    "quant_dequant_mxfp6": "x, quant_dtype, scale_calculation_mode='even', *, backend='auto'",
    "quant_gmm": GMM.format(0),
    "quant_gmm_v2": GMM.format(1),
    "quantize_affine": "base, bits, axis, group_size, scale, shift",
    "quantize_symmetric": "base, dtype, axis, scale",
}
DIFFERENTIABLE = [name for name in SIGNATURES if "gmm" in name or "quant_dequant" in name]

every_operator = pytest.mark.parametrize("name", SIGNATURES)


def arguments(name, rows=6):
    """A valid call, with transposed operands, some of which require a gradient."""
    x = torch.randn(40, rows, dtype=torch.float16).T.requires_grad_()
    scale = torch.rand(rows, 1, dtype=torch.float16) / 20 + 0.01
    packed = torch.randint(256, (48, rows), dtype=torch.uint8).T
    exponents = torch.randint(120, 130, (rows, 3), dtype=torch.uint8)
    if "gmm" in name:
        return {
            "x": packed.char(),
            "weight": torch.randint(-128, 128, (2, 5, 48), dtype=torch.int8).mT,
            "scale": (torch.rand(2, 5) / 1e4).requires_grad_(),
            "per_token_scale": torch.rand(rows),
            "group_list": torch.tensor([2, 3]),
            "act_type": 5,
        }
    values = {
        "dequant_mxfp4": (packed, exponents, torch.float16),
        "dequant_mxfp6": (packed, exponents[:, :2], torch.float32, "fp6_e2m3"),
        "quant_dequant_mxfp4": (x,),
        "quant_dequant_mxfp6": (x, "fp6_e3m2", "floor"),
        "quantize_affine": (x, 8, 0, 40, scale, scale * 100),
        "quantize_symmetric": (x, torch.int8, 0, scale),
    }[name]
    return dict(zip(inspect.signature(getattr(ops, name)).parameters, values, strict=False))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_public_signatures():
    assert ops.__all__ == list(SIGNATURES)
    for name, expected in SIGNATURES.items():
        signature = inspect.signature(getattr(ops, name))
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        assert str(inspect.Signature(bare)) == f"({expected})"
        schema = getattr(torch.ops.hf_quant, name).default._schema
        assert [each.name for each in schema.arguments] == list(signature.parameters)


@every_operator
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.hf_quant, name).default, (), arguments(name))
    assert set(results.values()) == {"SUCCESS"}


@every_operator
def test_compiles_whole_with_dynamic_shapes(name):
    torch.compiler.reset()
    function = getattr(ops, name)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (6, 9):
        given = arguments(name, rows)
        assert_same(compiled(**given), function(**given))


def test_compiling_tells_ends_from_counts():
    # The two functions share their code, by which the compiler caches graphs.
    torch.compiler.reset()
    given = arguments("quant_gmm")
    for function in (ops.quant_gmm, ops.quant_gmm_v2):
        compiled = torch.compile(function, fullgraph=True, backend="eager")
        assert_same(compiled(**given), function(**given))


def test_inductor_keeps_every_result():
    calls = {name: arguments(name) for name in SIGNATURES}
    float8 = calls["quantize_symmetric"] | {"dtype": torch.float8_e4m3fn}

    def run_all():
        results = [getattr(ops, name)(**given) for name, given in calls.items()]
        return [*results, ops.quantize_symmetric(**float8)]

    with torch.no_grad():
        assert_same(torch.compile(run_all, fullgraph=True)(), run_all())


@every_operator
def test_autocast_changes_nothing(name):
    given = arguments(name)
    with torch.autocast("cpu", torch.bfloat16):
        out = getattr(ops, name)(**given)
    assert_same(out, getattr(ops, name)(**given))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("namespace", [ops, torch.ops.hf_quant], ids=["function", "op"])
def test_a_tangent_is_refused_and_not_dropped(namespace, name):
    given = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments(name))
    key = "scale" if "gmm" in name else "x"
    primal = given.pop(key).contiguous()

    def function(value):
        return getattr(namespace, name)(**given, **{key: value})

    with pytest.raises(NotImplementedError, match="forward-mode AD"), forward_ad.dual_level():
        function(forward_ad.make_dual(primal, torch.ones_like(primal)))
    with pytest.raises(NotImplementedError, match="forward-mode AD"):
        torch.func.jvp(function, (primal,), (primal,))


@every_operator
def test_meta_tensors(name):
    given = arguments(name)
    expected = getattr(ops, name)(**given)
    out = getattr(ops, name)(**tree_map_only(torch.Tensor, lambda each: each.to("meta"), given))
    assert out.is_meta
    assert (out.shape, out.stride(), out.dtype) == (
        expected.shape,
        expected.stride(),
        expected.dtype,
    )
