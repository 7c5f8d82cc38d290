"""Decoding is exact on every backend."""

import pytest
import torch

from hf_quant_kernels.formats import FAMILIES, Format, Layout, PackedWeight, nvfp4
from hf_quant_kernels.formats.weight import as_bytes, pack_codes
from hf_quant_kernels.ops.decode import dequantize, embedding
from hf_quant_kernels.ops.product import experts, linear
from hf_quant_kernels.samples import random_weight
from support.backends import BACKENDS, DTYPES, compact, equal_scales, on

FORMATS = [Format.of(name) for name in FAMILIES] + [
    Format.of(name, symmetric=not family.symmetric)
    for name, family in FAMILIES.items()
    if not family.element.is_float
]

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def value_of(code, fmt):
    """From the specification, in Python numbers."""
    element = fmt.element
    if not element.is_float:
        if fmt.weights == "int8" and fmt.symmetric:
            return code - 256 * (code > 127)
        return code - 2 ** (element.bits - 1) if fmt.symmetric else code - 1.5
    sign, rest = divmod(code, 2 ** (element.bits - 1))
    exponent, mantissa = divmod(rest, 2**element.mantissa_bits)
    fraction, bias = mantissa / 2**element.mantissa_bits, 2 ** (element.exponent_bits - 1) - 1
    size = 2.0 ** (exponent - bias) * (1 + fraction) if exponent else 2.0 ** (1 - bias) * fraction
    return -size if sign else size


def every_code(fmt):
    """Each code in each column, with a scale of a half and, where there is one, a zero of 1.5."""
    count, columns = 2**fmt.element.bits, 128
    layout = Layout(fmt, count, columns)
    codes = (torch.arange(count)[:, None] + torch.arange(columns) * 7 // 3) % count
    grid = (count, layout.groups)
    scales = equal_scales(layout, 0.5)
    zeros = None if fmt.symmetric else as_bytes(torch.full(grid, 1.5).half())
    weight = PackedWeight(layout, pack_codes(codes.byte(), layout), scales, zeros, None)
    return weight, torch.tensor([value_of(code, fmt) / 2 for code in range(count)])[codes]


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_code_decodes_exactly(fmt, backend):
    weight, expected = every_code(fmt)
    weight, ids = on(backend, weight), torch.tensor([[3, 0], [1, 3]])
    assert torch.equal(dequantize(weight, torch.float32, backend).cpu(), expected)
    assert torch.equal(
        embedding(on(backend, ids), weight, torch.float32, backend).cpu(), expected[ids]
    )
    identity = on(backend, torch.eye(128))
    for columns in (slice(0, 1), slice(77, 78), slice(120, 128), slice(None)):
        assert torch.equal(
            linear(identity[columns], weight, None, backend).cpu(), expected.T[columns]
        )


@pytest.mark.parametrize("fmt", FORMATS[: len(FAMILIES)], ids=str)
def test_every_code_decodes_exactly_in_an_expert(fmt, backend):
    weight, expected = every_code(fmt)
    parts = [None if part is None else torch.stack([part * 0, part]) for part in weight.tensors]
    stack = on(backend, PackedWeight(Layout(fmt, *weight.layout.shape, experts=2), *parts))
    x, ids = on(backend, torch.eye(128)[40:43]), on(backend, torch.ones(3, dtype=torch.long))
    assert torch.equal(experts(x, stack, ids, None, backend).cpu(), expected.T[40:43])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fmt",
    [
        Format.of("int4", column_scale=True),
        Format.of("int3", 96, scale_dtype="float32", column_scale=True),
        Format.of("int5", 16, scale_dtype="bfloat16"),
        Format.of("fp6_e3m2", column_scale=True),
        compact(),
        compact("int6", 96),
    ],
    ids=str,
)
def test_scales_apply_in_float32_and_round_once(fmt, dtype, backend):
    weight = random_weight(Layout(fmt, 7, 203, experts=2), torch.Generator().manual_seed(1))
    assert torch.equal(
        dequantize(on(backend, weight), dtype, backend).cpu(), weight.decode().to(dtype)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_mx_scale_decodes_and_saturates(dtype, backend):
    layout = Layout(Format.of("mxfp4"), 255, 32)
    codes = pack_codes(torch.arange(32).remainder(16).byte().expand(255, -1), layout)
    weight = PackedWeight(layout, codes, torch.arange(255).byte()[:, None], None, None)
    values = torch.tensor([value_of(k % 16, layout.format) for k in range(32)]).double()
    exact = 2.0 ** torch.arange(-127, 128).double()[:, None] * values
    expected = exact.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    assert torch.equal(dequantize(on(backend, weight), dtype, backend).cpu(), expected)


def test_every_nvfp4_scale_decodes_exactly(backend):
    """Zero, subnormal and negative bytes too. Row scales use all 24 bits, and have both signs."""
    rows, columns = 7, 37 * 16  # a group of padding follows
    layout = Layout(Format.of("nvfp4"), rows, columns)
    valid = torch.tensor([byte for byte in range(256) if byte % 128 != 127], dtype=torch.uint8)
    scale_bytes = valid[(37 * torch.arange(rows)[:, None] + torch.arange(layout.groups)) % 254]
    row_scale = torch.randn(rows, 1) * torch.logspace(-20, 20, rows)[:, None]
    codes = torch.arange(columns).remainder(16).byte().expand(rows, -1)
    scales = nvfp4.join_scales(scale_bytes, row_scale)
    weight = on(backend, PackedWeight(layout, pack_codes(codes, layout), scales, None, None))
    values = torch.tensor([value_of(k % 16, layout.format) for k in range(columns)])
    by_group = scale_bytes.view(torch.float8_e4m3fn).float() * row_scale
    expected = values * by_group.repeat_interleave(16, 1)[:, :columns]
    assert torch.equal(dequantize(weight, torch.float32, backend).cpu(), expected)
    # A product may apply the row scale last, so it rounds once where the definition rounds twice.
    picked = linear(on(backend, torch.eye(columns)[-3:]), weight, None, backend).cpu()
    torch.testing.assert_close(picked, expected.T[-3:], rtol=2**-22, atol=0)


def every_compact_byte(fmt, groups):
    """A stack of two experts, whose scales and whose zeros each take all 256 bytes, and its values
    by the specification. Row scales have both signs and many exponents."""
    bits, rows = fmt.element.bits, -(-128 // groups)
    layout = Layout(fmt, rows, groups * fmt.group_size, experts=2)
    count = torch.arange(2 * rows * layout.groups).view(2, rows, -1)
    used = torch.arange(2 * rows * groups).view(2, rows, groups)  # a last group may be padding
    s, z = count % 256, count % 256
    s[..., :groups], z[..., :groups] = used % 256, (used * 37 + 11) % 256
    sign, exponent, fraction = (torch.randint(size, (2, rows, 1)) for size in (2, 120, 128))
    exponent += 67
    low, high = exponent % 2 * 128 + fraction, sign * 128 + exponent // 2
    row_scale = (1 - 2 * sign) * 2 ** (exponent - 127).double() * (1 + fraction / 128)
    codes, group = torch.randint(2**bits, layout.shape), torch.arange(layout.columns)
    group //= fmt.group_size
    exact = row_scale * s[..., group] * (codes - z[..., group] / 2 ** (8 - bits))
    scales = torch.cat([s, low, high], -1).byte()
    return PackedWeight(layout, pack_codes(codes.byte(), layout), scales, z.byte(), None), exact


@pytest.mark.parametrize(
    ("weights", "group_size", "groups"),
    [
        *(("int2", 16, 12), ("int3", 32, 5), ("int4", 32, 7), ("int4", 32, 8)),
        *(("int5", 64, 3), ("int6", 96, 3), ("int8", 32, 9)),
    ],
)
def test_every_compact_byte_decodes_exactly(weights, group_size, groups, backend):
    """With an odd number of groups, every other row scale lies at an odd address."""
    stack, exact = every_compact_byte(compact(weights, group_size, column_scale=False), groups)
    stack, ids = on(backend, stack), on(backend, torch.tensor([1, 0, 1]))
    assert torch.equal(dequantize(stack, torch.float32, backend).cpu().double(), exact)
    rows = embedding(ids, stack.expert(1), torch.float32, backend)
    assert torch.equal(rows.cpu().double(), exact[1, [1, 0, 1]])
    # These rows of the identity read one column of each group.
    columns = torch.arange(groups) * (group_size + 1)
    x = on(backend, torch.eye(exact.shape[-1])[columns])
    for expert, picked in (0, slice(None)), (1, slice(None)), (1, slice(-1, None)):
        out = linear(x[picked], stack.expert(expert), None, backend)
        assert torch.equal(out.cpu().double(), exact[expert].T[columns[picked]])


@pytest.mark.parametrize("index", [-1, 16])
def test_an_index_out_of_range_raises(index, backend):
    weight, _ = every_code(Format.of("int4"))
    with pytest.raises(IndexError, match=f"Index {index} is out of range"):
        embedding(torch.tensor([0, index]), weight, torch.float32, backend)
