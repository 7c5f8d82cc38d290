import math

import pytest
import torch

from hf_quant import ops
from hf_quant_kernels import BackendError
from hf_quant_kernels.formats.elements import FP4, FP6_E2M3, FP6_E3M2, decode_float, encode_float
from hf_quant_kernels.formats.microscaling import block_scale
from hf_quant_kernels.reference.microscaling import CPU_TILE_BLOCKS
from support.backends import DTYPES, needs_triton, on
from support.vectors import load

ELEMENTS = {element.name: element for element in (FP6_E3M2, FP6_E2M3, FP4)}
*CAST_CASES, E8M0_CASE = load("minifloat_casts")
TABLES = {case["format"]: case["table"].double() for case in CAST_CASES}
ROUNDS_UP_FROM = {"fp6_e3m2": 1.875, "fp6_e2m3": 1.9375, "fp4": 1.75}
MX_CASES = [
    pytest.param(case, id=f"{name}-{case['id']}")
    for name in ("mx_fp4", "mx_fp6_e2m3", "mx_fp6_e3m2", "mx_floor")
    for case in load(name)
]

every_backend = pytest.mark.parametrize(
    "backend", ["torch", pytest.param("triton", marks=needs_triton)]
)
every_format = pytest.mark.parametrize("name", ELEMENTS)


def quant_dequant(x, name, mode="even", backend="torch"):
    x = on(backend, x)
    if name == "fp4":
        return ops.quant_dequant_mxfp4(x, mode, backend=backend).cpu()
    return ops.quant_dequant_mxfp6(x, name, mode, backend=backend).cpu()


def dequant(packed, scale, dtype, name, backend="torch"):
    packed, scale = on(backend, packed), on(backend, scale)
    if name == "fp4":
        return ops.dequant_mxfp4(packed, scale, dtype, backend=backend).cpu()
    return ops.dequant_mxfp6(packed, scale, dtype, name, backend=backend).cpu()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def saturate(values, dtype):
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def nearest_in_table(x, name, mode):
    """The definition, for x [M, K]: a search of ml_dtypes' table, in float64."""
    blocks = torch.nn.functional.pad(x.double(), (0, -x.shape[1] % 32)).view(len(x), -1, 32)
    absmax = blocks.abs().amax(-1, keepdim=True)
    half_fraction, exponent = torch.frexp(absmax)
    exponent = exponent - math.frexp(TABLES[name].max())[1]
    if mode == "even":
        exponent += 2 * half_fraction >= ROUNDS_UP_FROM[name]
    scale = 2.0 ** exponent.clamp(-127, 127).double()
    # Even codes come first, so that they win ties.
    table = torch.cat((TABLES[name][0::2], TABLES[name][1::2]))
    values = table[((blocks / scale)[..., None] - table).abs().argmin(-1)] * scale
    values = torch.where(absmax.isfinite(), values, torch.nan)
    return saturate(values.flatten(1)[:, : x.shape[1]], x.dtype)


def pack(codes, bits):
    number = sum(code << bits * place for place, code in enumerate(codes))
    return torch.tensor(list(number.to_bytes(len(codes) * bits // 8, "little")), dtype=torch.uint8)


@pytest.mark.parametrize("case", CAST_CASES, ids=lambda case: case["format"])
def test_codes_match_ml_dtypes(case):
    element = ELEMENTS[case["format"]]
    codes = encode_float(case["x"], element)
    assert_same(codes, torch.where(case["values"] == 0, 0, case["codes"]))
    assert_same(decode_float(case["codes"], element), case["values"])


@every_backend
@pytest.mark.parametrize("case", CAST_CASES, ids=lambda case: case["format"])
def test_rounding_matches_ml_dtypes(backend, case):
    # Beside the format's largest value, anything under the next power of two has a scale of 1.
    largest = case["table"].max()
    limit = torch.tensor(2.0 ** math.frexp(largest)[1]).nextafter(largest)
    x = torch.stack((case["x"].clamp(-limit, limit), largest.expand_as(case["x"])), 1)
    out = quant_dequant(x, case["format"], "floor", backend)[:, 0]
    assert_same(out, case["values"])
    assert not out[out == 0].signbit().any()


@every_backend
@pytest.mark.parametrize("case", MX_CASES)
def test_matches_quark_and_torchao(backend, case):
    name = case["format"]
    if case["op"] == "mx":
        assert_same(quant_dequant(case["x"], name, case["scale_mode"], backend), case["qdq"])
    for expected in (value for key, value in case.items() if key.startswith("dequant_")):
        out = dequant(case["packed"], case["scale_e8m0"], expected.dtype, name, backend)
        assert_same(out, expected)


@pytest.mark.parametrize("case", [p for p in MX_CASES if {"x", "scale_e8m0"} <= set(p.values[0])])
def test_scale_bytes_match_quark_and_torchao(case):
    absmax = case["x"].float().unflatten(-1, (-1, 32)).abs().amax(-1)
    byte = block_scale(absmax, ELEMENTS[case["format"]], case["scale_mode"])
    # Quark writes 1 where torchao writes 0.
    assert_same(byte.clamp(min=1) if "packed" in case else byte, case["scale_e8m0"])


@every_backend
@every_format
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_decodes_under_every_scale(backend, name, dtype):
    codes = [code % len(TABLES[name]) for code in range(64)]
    packed = pack(codes, ELEMENTS[name].bits).expand(256, -1)
    scale = torch.arange(256, dtype=torch.uint8)[:, None].expand(-1, 2)
    expected = TABLES[name][codes] * E8M0_CASE["table"].double()[:, None]
    assert_same(dequant(packed, scale, dtype, name, backend), saturate(expected, dtype))


@every_backend
@every_format
@pytest.mark.parametrize("mode", ["even", "floor"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_at_every_exponent(backend, name, mode, dtype):
    info = torch.finfo(dtype)
    exponents = torch.arange(math.log2(info.tiny * info.eps), math.frexp(info.max)[1]).double()
    x = saturate(torch.randn(len(exponents), 45).double() * 2 ** exponents[:, None], dtype)
    assert_same(quant_dequant(x, name, mode, backend), nearest_in_table(x, name, mode))


@every_backend
@every_format
def test_the_scale_steps_up_exactly_at_the_threshold(backend, name):
    x, threshold = torch.rand(2, 32) / 16, torch.tensor(ROUNDS_UP_FROM[name])
    x[:, 0] = torch.stack((threshold, threshold.nextafter(torch.tensor(0.0))))
    out = quant_dequant(x, name, "even", backend)
    assert_same(out, nearest_in_table(x, name, "even"))
    assert out[0, 0] == 2 > out[1, 0]


@every_backend
@every_format
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_values_stay_finite_and_others_spoil_only_their_block(backend, name, dtype):
    largest = torch.finfo(dtype).max
    x = torch.ones(6, 64, dtype=dtype)
    x[:5, 7] = torch.tensor([torch.nan, torch.inf, -torch.inf, largest, -largest])
    x[5, :32] = -0.0
    out = quant_dequant(x, name, "even", backend)
    assert out[:3, :32].isnan().all()
    assert out[3:5, 7].tolist() == [largest, -largest]
    assert out[5, :32].tolist() == [0] * 32 and not out[5].signbit().any()
    assert_same(out[:, 32:], x[:, 32:])


@every_backend
@pytest.mark.parametrize("shape", [(), (1,), (70,), (2, 3, 33), (2, 1, 2, 64)])
def test_any_rank_and_strides(backend, shape):
    x = torch.randn(*shape[::-1], 2)[..., 0].permute(tuple(reversed(range(len(shape)))))
    before = x.clone()
    expected = nearest_in_table(x.reshape(-1, shape[-1] if shape else 1), "fp6_e2m3", "even")
    assert_same(quant_dequant(x, "fp6_e2m3", "even", backend), expected.view(shape))
    assert_same(x, before)


@every_backend
def test_decoding_any_rank_and_strides(backend):
    case = load("mx_fp6_e3m2")[0]
    packed, scale, expected = (
        case[key].unflatten(0, (3, 4)).transpose(0, 1)
        for key in ("packed", "scale_e8m0", "dequant_float32")
    )
    for index in (..., (1, 2)):
        out = dequant(packed[index], scale[index], torch.float32, "fp6_e3m2", backend)
        assert_same(out, expected[index])


def test_more_blocks_than_one_tile():
    x = torch.randn(7, 32)
    copies = CPU_TILE_BLOCKS // 7 + 2
    expected = nearest_in_table(x, "fp4", "even")
    assert_same(quant_dequant(x.repeat(copies, 1), "fp4"), expected.repeat(copies, 1))


@pytest.mark.parametrize(("rows", "blocks"), [(0, 2), (3, 0)])
def test_empty_input(rows, blocks):
    x = torch.ones(rows, blocks * 32)
    packed, scale = torch.ones(rows, blocks * 24).byte(), torch.ones(rows, blocks).byte()
    assert_same(quant_dequant(x, "fp4"), x)
    assert_same(dequant(packed, scale, torch.float16, "fp6_e3m2"), x.half())


@every_format
def test_gradients_pass_straight_through(name):
    x, grad = torch.randn(3, 40, requires_grad=True), torch.randn(3, 40)
    quant_dequant(x, name).mul_(2).backward(grad)
    assert_same(x.grad, 2 * grad)


def test_bad_arguments_to_rounding(namespace):
    x = torch.ones(2, 32)
    with pytest.raises(NotImplementedError, match="'ceil'"):
        namespace.quant_dequant_mxfp6(x, "fp6_e3m2", "ceil")
    with pytest.raises(NotImplementedError, match="'ceil'"):
        namespace.quant_dequant_mxfp4(x, "ceil")
    with pytest.raises(ValueError, match="quant_dtype: 'fp4'"):
        namespace.quant_dequant_mxfp6(x, "fp4")
    for dtype in (torch.float64, torch.int32):
        with pytest.raises(TypeError, match=str(dtype)):
            namespace.quant_dequant_mxfp4(x.to(dtype))
    with pytest.raises(ValueError, match="backend: 'cuda'"):
        namespace.quant_dequant_mxfp4(x[:0], backend="cuda")
    with pytest.raises(BackendError, match="'native' cannot run"):
        namespace.quant_dequant_mxfp4(x, backend="native")


def test_bad_arguments_to_decoding(namespace):
    packed, scale = torch.ones(2, 48).byte(), torch.ones(2, 2).byte()
    with pytest.raises(ValueError, match=r"24 bytes, got shape \(2, 45\)"):
        namespace.dequant_mxfp6(packed[:, :45], scale, torch.float32, "fp6_e2m3")
    with pytest.raises(ValueError, match=r"scale of shape \(2, 3\), got \(2, 2\)"):
        namespace.dequant_mxfp4(packed, scale, torch.float32)
    with pytest.raises(ValueError, match=r"float_dtype: torch\.int8"):
        namespace.dequant_mxfp6(packed, scale, torch.int8, "fp6_e2m3")
    with pytest.raises(ValueError, match="quant_dtype: 'fp6'"):
        namespace.dequant_mxfp6(packed, scale, torch.float32, "fp6")
    with pytest.raises(TypeError, match=r"got torch\.uint8 and torch\.float32"):
        namespace.dequant_mxfp6(packed, scale.float(), torch.float32, "fp6_e2m3")
    with pytest.raises(RuntimeError, match="scale on meta"):
        namespace.dequant_mxfp6(packed, scale.to("meta"), torch.float32, "fp6_e2m3")
