"""The DeepSpeed operators against DeepSpeed's own results, and without its defects."""

import inspect
import sys

import pytest
import torch

from hf_quant_integrations import deepspeed
from hf_quant_integrations.deepspeed import Quantizer, QuantizerBuilder
from hf_quant_kernels import BackendError
from support.backends import needs_triton, on
from support.vectors import load

SYMMETRIC, ASYMMETRIC = Quantizer.Symmetric, Quantizer.Asymmetric
FAKE = [
    f"ds_{sr}quantize{asym}_fp{width}"
    for sr in ("", "sr_")
    for asym in ("", "_asym")
    for width in (16, 32)
]
PACKING, SWIZZLE = "num_bits, quant_type", "pipeline_size, nodes, devices_per_node"
REDUCTION = f"in_groups, out_groups, {PACKING}, devices_per_node"
UNSIGNED = "data_in, scale_buffer, min_val_buffer, num_group, group_size"
SIGNATURES = {
    **dict.fromkeys(FAKE, "vals, groups, bits"),
    "quantize": f"input_vals, groups, {PACKING}",
    "dequantize": f"quantized_data, params, groups, {PACKING}",
    "dequantize_fp32": f"quantized_data, params, groups, {PACKING}",
    "dequantize_int4_to_half_experimental": UNSIGNED,
    "dequantize_int8_to_half_experimental": UNSIGNED,
    "swizzle_quant": f"input_vals, groups, {PACKING}, {SWIZZLE}",
    "loco_swizzle_quant": f"input_vals, error_feedback, err_beta, groups, {PACKING}, {SWIZZLE}",
    "quantized_reduction": f"input_vals, input_scales, {REDUCTION}",
    "loco_quantized_reduction": f"input_vals, input_scales, error_feedback, err_beta, {REDUCTION}",
}

# A backend that is asked for by name runs or raises.
each_backend = pytest.mark.parametrize(
    "backend", ["torch", pytest.param("triton", marks=needs_triton)]
)


def each_case(file, *starts):
    cases = [case for case in load(file) if case["op"].startswith(starts)]
    assert cases
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case['id']}-{case['op']}")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def dtype_of(name):
    return torch.float16 if name.endswith("16") else torch.float32


def test_names_and_argument_order():
    assert deepspeed.__all__ == ["Quantizer", "QuantizerBuilder"]
    public = {name for name in vars(Quantizer) if not name.startswith("_")}
    assert public == {*SIGNATURES, "Symmetric", "Asymmetric"}
    assert (SYMMETRIC, ASYMMETRIC) == (0, 1)
    for name, expected in SIGNATURES.items():
        assert isinstance(vars(Quantizer)[name], staticmethod)
        given = inspect.signature(getattr(Quantizer, name)).parameters.values()
        assert ", ".join(each.name for each in given if each.kind != each.KEYWORD_ONLY) == expected


def test_the_builder(monkeypatch):
    builder, state = QuantizerBuilder(), torch.get_rng_state()
    assert builder.load() is builder.load(verbose=True) is Quantizer
    assert (builder.BUILD_VAR, builder.sources()) == ("DS_BUILD_QUANTIZER", [])
    assert QuantizerBuilder("other").absolute_name() == "deepspeed.ops.quantizer.quantizer_op"
    assert builder.is_compatible() is True
    assert torch.equal(torch.get_rng_state(), state)
    assert "deepspeed" not in sys.modules
    # A device that holds no values cannot return any.
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    with pytest.warns(UserWarning, match="cannot run on meta"):
        assert builder.is_compatible(verbose=True) is False


@each_backend
@each_case("int_quantize", "quantize")
def test_packed_vectors(case, backend):
    settings = case["groups"], case["num_bits"], case["quant_type"]
    packed = Quantizer.quantize(on(backend, case["x"]), *settings, backend=backend)
    assert_same(packed, (case["q"], case["params"]))
    assert_same(Quantizer.dequantize(*packed, *settings, backend=backend), case["dequant"])
    wide = Quantizer.dequantize_fp32(*packed, *settings, backend=backend)
    assert_same(wide.half(), case["dequant"])
    if "dequant_fp32" in case:
        assert_same(wide, case["dequant_fp32"])


@each_case("int_quantize", "ds_")
def test_fake_vectors(case):
    vals = case["x"].clone()
    assert getattr(Quantizer, case["op"])(vals, case["groups"], case["bits"]) is vals
    assert_same(vals, case["out"])


@each_backend
@each_case("int_swizzle_reduce", "")
def test_swizzle_and_reduction_vectors(case, backend):
    error = on(backend, case["error_in"].clone()) if "error_in" in case else None
    given = case | {"error_feedback": error, "input_scales": case.get("params_in")}
    given["input_vals"] = case.get("x", case.get("q_in"))
    arguments = [on(backend, given[name]) for name in SIGNATURES[case["op"]].split(", ")]
    result = getattr(Quantizer, case["op"])(*arguments, backend=backend)
    assert_same(result, (case["q"], case["params"]))
    assert_same(error, case.get("error_out"))


@each_case("int_python_references", "quantize_reference")
def test_codes_of_the_python_reference(case):
    data, params = Quantizer.quantize(
        case["x"], case["groups"], case["num_bits"], case["quant_type"]
    )
    if case["num_bits"] == 4:
        data = torch.stack((data >> 4, (data & 15 ^ 8) - 8), -1).flatten(1)
    allowed = {"exact": 0, "one code": 1}[case["tolerance"]]
    assert (data.int() - case["codes"]).abs().max() <= allowed
    if not allowed:
        assert_same(params[:, 0], case["step"])


@each_case("int_python_references", "fake_quantize_reference")
def test_values_of_the_python_reference(case):
    x = case["x"]
    step = (2 * x.float().abs().amax(1, keepdim=True) + 1e-5) / 2 ** case["bits"]
    out = Quantizer.ds_quantize_fp16(x.clone(), case["groups"], case["bits"])
    assert ((out.float() - case["out"].float()).abs() / step).round().max() <= 1


@pytest.mark.parametrize("groups", [32, 3])  # DeepSpeed launches nothing under 32
@each_case("int_python_references", "dequantize_int")
def test_unsigned_vectors(case, groups):
    given = (case[name][:groups] for name in ("data", "scale", "min_val"))
    assert_same(getattr(Quantizer, case["op"])(*given, groups, 16), case["out"][:groups])


@each_case("int_all_to_all", "")
def test_the_operators_compose_into_deepspeeds_all_to_all(case):
    """DeepSpeed's recipe, with indexing for the collectives. It divides by the nodes alone."""
    nodes, devices, loco = case["nodes"], case["devices_per_node"], case["loco"]
    ranks, shape = range(nodes * devices), case["grads"].shape[2:]
    groups, size = max(*shape, len(ranks)), shape.numel()
    swizzle = groups, 4, SYMMETRIC, 1, nodes, devices
    reduction = groups, groups // devices, 4, SYMMETRIC, devices

    def received(messages, sources, index):
        parts = zip(*(messages[source] for source in sources), strict=True)
        return [torch.cat([each.chunk(len(sources))[index] for each in part]) for part in parts]

    def stored(error, count):
        packed = Quantizer.quantize(error, count, 8, SYMMETRIC)
        return Quantizer.dequantize(*packed, count, 8, SYMMETRIC)

    def run(name, inputs, errors, settings, count):
        if not loco:
            return [getattr(Quantizer, name)(*each, *settings) for each in inputs]
        operator, pairs = getattr(Quantizer, f"loco_{name}"), zip(inputs, errors, strict=True)
        results = [operator(*each, error, loco["err_beta"], *settings) for each, error in pairs]
        errors[:] = [stored(error, count) for error in errors]
        return results

    calls = 0
    for grads, expected in zip(case["grads"], case["out"], strict=True):
        if calls == 0 or calls > loco["reset_T"]:
            calls, first = 0, [torch.zeros(size).half() for _ in ranks]
            second = [torch.zeros(size // devices).half() for _ in ranks]
        calls += 1
        sent = run("swizzle_quant", [(each,) for each in grads], first, swizzle, groups)
        within = [received(sent, ranks[r - r % devices :][:devices], r % devices) for r in ranks]
        sent = run("quantized_reduction", within, second, reduction, groups // devices)
        for rank in ranks:
            packed = received(sent, ranks[rank % devices :: devices], rank // devices)
            pieces = Quantizer.dequantize(*packed, groups // devices, 4, SYMMETRIC).chunk(nodes)
            assert_same(sum(pieces) / nodes, expected[rank])


@each_backend
def test_the_swizzles_order(backend):
    x = on(backend, -torch.arange(8.0).repeat_interleave(2).half())
    packed = Quantizer.swizzle_quant(x, 8, 8, SYMMETRIC, 1, 2, 4, backend=backend)
    values = Quantizer.dequantize(*packed, 8, 8, SYMMETRIC, backend=backend)
    assert (-values[::2]).tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


@pytest.mark.parametrize("name", FAKE)
@pytest.mark.parametrize("size", [3, 50])
@pytest.mark.parametrize("offset", [0, 20000, -20000])  # DeepSpeed's searches start from 10000
def test_fake_results_lie_on_their_grid(name, size, offset):
    x = (torch.randn(6, size) * (800 if offset else 0.3) + offset).to(dtype_of(name))
    out, x = getattr(Quantizer, name)(x.clone(), 6, 3).double(), x.double()
    low, high = x.aminmax(dim=1, keepdim=True)
    if "asym" in name:
        step, least, most = (high - low + 1e-5) / 8, 0, 7 if "sr" in name else 8
    else:
        low, step, least, most = 0, (2 * torch.maximum(high, -low) + 1e-5) / 8, -4, 3
    codes, exact = ((out - low) / step).round(), ((x - low) / step).clamp(least, most)
    slack = 2 * torch.finfo(dtype_of(name)).eps * x.abs().amax(1, keepdim=True)
    assert ((codes * step + low - out).abs() <= slack).all()
    assert least <= codes.min() <= codes.max() <= most
    assert (codes - exact).abs().max() <= (1 if "sr" in name else 0.50001)


@pytest.mark.parametrize("name", FAKE[4:])
def test_stochastic_rounding_is_unbiased(name):
    """Under the top level, where the clamp begins, a value's mean over many draws is itself."""
    draws, row = 4000, torch.cat((torch.tensor([-1.0, 1.0]), torch.linspace(-0.99, 0.74, 62)))
    row = row.to(dtype_of(name))
    out = getattr(Quantizer, name)(row.repeat(draws, 1), draws, 3).double()[:, 2:]
    step, row = (2 + 1e-5) / 8, row.double()[2:]
    chance = ((row + 1) / step).frac() if "asym" in name else (row / step).abs().frac()
    errors = (out - row) / (step * (chance * (1 - chance)).sqrt())
    scores = errors.sum(0) / draws**0.5  # standard normal, if unbiased
    assert scores.abs().max() < 4.5
    assert 25 < scores.square().sum() < 120  # chi-squared with 62 degrees, each tail under 2e-5
    # Neighbours draw independently.
    assert (errors[:, 1:] * errors[:, :-1]).mean().abs() < 4.5 / (61 * draws) ** 0.5


@pytest.mark.parametrize("name", FAKE[4:])
def test_stochastic_rounding_follows_the_seed(name):
    x = torch.randn(4, 64).to(dtype_of(name))

    def two_calls(seed):
        torch.manual_seed(seed)
        return torch.stack([getattr(Quantizer, name)(x.clone(), 4, 4) for _ in range(2)])

    assert torch.equal(two_calls(1), two_calls(1))
    assert not torch.equal(two_calls(1), two_calls(2))
    assert not torch.equal(*two_calls(1))


@each_backend
@pytest.mark.parametrize("size", [24, 6, 40000])
def test_padding_is_no_part_of_a_range(size, backend):
    x = (torch.rand(2, size) + 5).half()
    _, params = Quantizer.quantize(on(backend, x), 2, 4, ASYMMETRIC, backend=backend)
    low, high = x.float().aminmax(dim=1)
    assert_same(params, torch.stack((1 / (16 / (high - low)), (high + low) / 2), 1))


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_dtypes_keep_their_range(dtype, backend):
    x = (torch.randn(3, 32) * torch.tensor([[1e-20], [1], [1e30]])).to(dtype)
    packed = Quantizer.quantize(on(backend, x), 3, 8, SYMMETRIC, backend=backend)
    out = Quantizer.dequantize_fp32(*packed, 3, 8, SYMMETRIC, backend=backend).cpu()
    assert ((out - x).abs() <= x.float().abs().amax(1, keepdim=True) / 127.9).all()


def calls():
    """A valid call of each operator."""
    x, error = torch.randn(8, 12).half(), (torch.randn(8, 12) / 9).half()
    data, params = Quantizer.quantize(x, 8, 4, ASYMMETRIC)
    unsigned = data.view(torch.uint8), params[:, 0].half(), params[:, 1].half(), 8
    arguments = {
        **{name: (x.to(dtype_of(name), copy=True), 8, 4) for name in FAKE},
        "quantize": (x, 8, 4, ASYMMETRIC),
        "dequantize": (data, params, 8, 4, ASYMMETRIC),
        "dequantize_fp32": (data, params, 8, 4, ASYMMETRIC),
        "dequantize_int4_to_half_experimental": (*unsigned, 12),
        "dequantize_int8_to_half_experimental": (*unsigned, 6),
        "swizzle_quant": (x, 8, 4, ASYMMETRIC, 1, 2, 2),
        "loco_swizzle_quant": (x, error, 0.8, 8, 4, ASYMMETRIC, 1, 2, 2),
        "quantized_reduction": (data, params, 8, 2, 4, ASYMMETRIC, 2),
        "loco_quantized_reduction": (data, params, error[:4].clone(), 0.8, 8, 2, 4, ASYMMETRIC, 2),
    }
    return {
        name: dict(zip(SIGNATURES[name].split(", "), given, strict=True))
        for name, given in arguments.items()
    }


def outcome(name, change=lambda tensor: tensor, wrap=lambda function: function):
    """An operator's result and, since some are overwritten, its tensor arguments."""
    torch.manual_seed(0)
    given = calls()[name]
    tensors = {key: change(each) for key, each in given.items() if torch.is_tensor(each)}
    return wrap(getattr(Quantizer, name))(**given | tensors), tensors


@pytest.mark.parametrize("name", SIGNATURES)
def test_strides_gradients_and_autocast_change_nothing(name):
    def strided(tensor):
        tensor = (
            tensor.t().contiguous().t() if tensor.dim() == 2 else tensor.repeat_interleave(2)[::2]
        )
        assert not tensor.is_contiguous()
        return tensor.requires_grad_(tensor.is_floating_point())

    with torch.autocast("cpu", torch.bfloat16):
        actual = outcome(name, strided)
    assert_same(actual, outcome(name))
    assert name in FAKE or not actual[0][-1].requires_grad


@pytest.mark.parametrize(
    "name", ["ds_quantize_fp16", "quantize", "dequantize", *(n for n in SIGNATURES if "loco" in n)]
)
def test_compiles_whole(name):
    torch.compiler.reset()
    compiled = outcome(name, wrap=torch.compile(fullgraph=True, backend="aot_eager"))
    assert_same(compiled, outcome(name))


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("ds_quantize_fp16", {"groups": 7}, ValueError, "96 values of vals do not divide into 7"),
        ("ds_quantize_fp16", {"vals": torch.ones(8)}, TypeError, "must be torch.float16"),
        ("ds_sr_quantize_fp32", {"vals": [1.0]}, TypeError, "must be a tensor"),
        ("ds_quantize_asym_fp32", {"bits": 0}, ValueError, "bits must be a positive"),
        ("ds_quantize_asym_fp32", {"bits": 25}, ValueError, "24 at most"),
        ("quantize", {"groups": 5}, ValueError, "do not divide into 5"),
        ("quantize", {"groups": 0}, ValueError, "groups must be a positive"),
        ("quantize", {"groups": 8.0}, ValueError, "groups must be a positive"),
        ("quantize", {"groups": 32}, ValueError, "even number"),
        ("quantize", {"input_vals": torch.ones(16, 3)}, ValueError, "last dimension"),
        ("quantize", {"input_vals": torch.ones(0, 8)}, ValueError, "The 0 values"),
        ("quantize", {"input_vals": torch.ones(16).double()}, TypeError, "float64"),
        ("quantize", {"num_bits": 6}, ValueError, "num_bits"),
        ("quantize", {"quant_type": 2}, ValueError, "quant_type"),
        ("quantize", {"quant_type": True}, ValueError, "quant_type"),
        ("quantize", {"backend": "cuda"}, ValueError, "backend"),
        ("quantize", {"backend": "native"}, BackendError, "no group_quantize kernel"),
        ("dequantize", {"groups": 5}, ValueError, "do not divide into 5"),
        ("dequantize", {"groups": 4}, ValueError, r"params of shape \(4, 2\)"),
        ("dequantize", {"groups": 16, "quant_type": 0}, ValueError, r"shape \(16, 1\)"),
        ("dequantize", {"params": torch.ones(8, 2).half()}, TypeError, "params must be"),
        ("dequantize", {"params": torch.ones(8, 2, device="meta")}, RuntimeError, "one device"),
        ("dequantize_fp32", {"quantized_data": torch.ones(8, 6)}, TypeError, "torch.int8"),
        ("dequantize_int4_to_half_experimental", {"group_size": 6}, ValueError, "holds 96"),
        ("dequantize_int8_to_half_experimental", {"num_group": 4}, ValueError, "scale_buffer"),
        ("swizzle_quant", {"nodes": 3}, ValueError, "is 6, which does not divide 8"),
        ("swizzle_quant", {"pipeline_size": -1}, ValueError, "pipeline_size"),
        ("loco_swizzle_quant", {"error_feedback": torch.ones(9).half()}, ValueError, "96 values"),
        ("loco_swizzle_quant", {"error_feedback": torch.ones(96)}, TypeError, "error_feedback"),
        ("loco_swizzle_quant", {"error_feedback": None}, TypeError, "error_feedback"),
        ("loco_swizzle_quant", {"input_vals": torch.ones(96)}, TypeError, "input_vals"),
        ("loco_swizzle_quant", {"err_beta": float("nan")}, ValueError, "err_beta"),
        ("quantized_reduction", {"devices_per_node": 3}, ValueError, "does not divide in_groups"),
        ("quantized_reduction", {"out_groups": 5}, ValueError, "48 values of the sum"),
        ("quantized_reduction", {"out_groups": 16}, ValueError, "even number"),
        ("loco_quantized_reduction", {"devices_per_node": 4}, ValueError, "hold 24 values"),
    ],
)
def test_bad_arguments(name, changes, error, message):
    with pytest.raises(error, match=message):
        getattr(Quantizer, name)(**calls()[name] | changes)
