import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_quant_kernels.formats import FAMILIES, Format, Layout, nvfp4
from hf_quant_kernels.formats.bitstream import join_stream, split_stream
from hf_quant_kernels.formats.compact import join_scales, split_scales
from hf_quant_kernels.formats.elements import FP8_E4M3, decode_float, encode_float, round_float
from hf_quant_kernels.formats.microscaling import decode_e8m0
from hf_quant_kernels.formats.packing import block_size, pack, unpack

WIDTHS = [2, 3, 4, 5, 6, 8]


def words_by_hand(codes, bits):
    """The layout as docs/checkpoints.md words it, one code at a time."""
    low = {3: 2, 5: 4, 6: 4}.get(bits, bits)
    high, per_word = bits - low, 32 // low
    words = [0] * (len(codes) * bits // 32)
    for k, code in enumerate(codes):
        first = k // 64 * 2 * bits
        word, place = divmod(k % 64, per_word)
        words[first + word] |= (code % 2**low) << (place * low)
        if high:
            high_word, turn = divmod(word, low // high)
            words[first + 2 * low + high_word] |= (code >> low) << (place * low + turn * high)
    return words


@given(st.sampled_from(WIDTHS), st.integers(1, 5), st.integers(0, 2**31))
def test_packing_follows_the_specification_and_round_trips(bits, blocks, seed):
    generator = torch.Generator().manual_seed(seed)
    shape = (2, 3, blocks * block_size(bits))
    codes = torch.randint(2**bits, shape, generator=generator, dtype=torch.uint8)
    words = pack(codes, bits)
    assert words.dtype == torch.int32
    assert words.nbytes * 8 == codes.numel() * bits
    assert [word % 2**32 for word in words[1, 2].tolist()] == words_by_hand(
        codes[1, 2].tolist(), bits
    )
    assert torch.equal(unpack(words, bits), codes)


def test_fp8_agrees_with_torch():
    codes = torch.arange(256, dtype=torch.uint8)
    theirs = codes.view(torch.float8_e4m3fn).float()
    numbers = theirs.isfinite()
    assert torch.equal(decode_float(codes, FP8_E4M3)[numbers], theirs[numbers])
    ordered = theirs[numbers].sort().values
    x = torch.cat([ordered, (ordered[1:] + ordered[:-1]) / 2, torch.randn(4096) * 50])
    rounded = decode_float(encode_float(x, FP8_E4M3), FP8_E4M3)
    assert torch.equal(rounded, x.to(torch.float8_e4m3fn).float())


def test_every_e8m0_byte():
    scales = decode_e8m0(torch.arange(256, dtype=torch.uint8))
    assert scales[:255].tolist() == [2.0 ** (byte - 127) for byte in range(255)]
    assert scales[255].isnan()


@pytest.mark.parametrize("weights", FAMILIES)
def test_a_code_costs_its_bits_and_no_more(weights):
    layout = Layout(Format.of(weights), rows=8, columns=576)
    assert layout.words * 32 == 576 * layout.format.element.bits
    assert Layout.from_key(layout.key) == layout


def test_compact_scales_cost_two_bytes_a_group_and_two_a_row():
    layout = Layout(Format.of("int4", 32, scale_dtype="compact"), rows=8, columns=200, experts=3)
    assert layout.shapes == ((3, 8, 28), (3, 8, 7 + 2), (3, 8, 7), None)
    assert layout.nbytes == 3 * 8 * (112 + 2 * 7 + 2)
    assert Layout.from_key(layout.key) == layout


def test_every_row_scale_is_stored_as_a_little_endian_bfloat16():
    numbers = torch.arange(2**16)
    row_scale = numbers.short().view(torch.bfloat16)[:, None]
    scales = join_scales(numbers[:, None] % 251, row_scale)
    assert torch.equal(scales.long(), torch.stack([numbers % 251, numbers % 256, numbers >> 8], 1))
    multiples, read = split_scales(scales)
    assert torch.equal(multiples, scales[:, :1])
    torch.testing.assert_close(read, row_scale.float(), rtol=0, atol=0, equal_nan=True)


def test_nvfp4_costs_a_byte_a_group_and_four_a_row():
    layout = Layout(Format.of("nvfp4"), rows=8, columns=200, experts=3)
    assert layout.shapes == ((3, 8, 28), (3, 8, 14 + 4), None, None)
    row_scale, scale_bytes = torch.randn(3, 8, 1), torch.randint(127, (3, 8, 14)).byte()
    scales = nvfp4.join_scales(scale_bytes, row_scale)
    assert torch.equal(scales, torch.cat([scale_bytes, row_scale.view(torch.uint8)], -1))
    assert all(map(torch.equal, nvfp4.split_scales(scales), (scale_bytes, row_scale)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "nvfp4", "group_size": 32}, "group_size for nvfp4: 32. Choose from 16"),
        ({"weights": "nvfp4", "scale_dtype": "float32"}, "Invalid scale_dtype"),
        ({"weights": "nvfp4", "column_scale": True}, "cannot have a column scale"),
        ({"weights": "int4", "scale_dtype": "e4m3"}, "Invalid scale_dtype"),
    ],
)
def test_nvfp4_has_one_form(settings, message):
    with pytest.raises(ValueError, match=message):
        Format.of(**settings)


@pytest.mark.parametrize("weights", ["nvfp4", "fp6_e2m3", "fp6_e3m2", "fp8_e4m3"])
def test_rounding_a_float_gives_the_value_of_its_code(weights):
    element = FAMILIES[weights].element
    x = torch.cat([torch.arange(-600, 600) * 2.0**power for power in (-11, -5, 0)])
    expected = decode_float(encode_float(x, element), element)
    assert torch.equal(round_float(x, element), expected)


@pytest.mark.parametrize(
    ("weights", "group_size", "symmetric", "message"),
    [
        ("int4", 32, True, "need asymmetric integers in groups"),
        ("int4", -1, False, "need asymmetric integers in groups"),
        ("fp6_e3m2", 32, True, "need asymmetric integers in groups"),
        ("fp6_e3m2", 32, False, "needs integer weights"),
        ("mxfp4", 32, True, "Invalid scale_dtype"),
        ("int4", 48, False, "Invalid group_size"),
    ],
)
def test_formats_that_cannot_be_compact(weights, group_size, symmetric, message):
    with pytest.raises(ValueError, match=message):
        Format(weights, group_size, symmetric, "compact")


@pytest.mark.parametrize("count", [1, 13, 64])
@pytest.mark.parametrize("bits", WIDTHS)
def test_a_bit_stream_is_one_little_endian_number(bits, count):
    codes = torch.randint(1 << bits, (2, count), dtype=torch.uint8)
    words = join_stream(codes, bits)
    assert words.shape == (2, math.ceil(count * bits / 32))
    for row, packed in zip(codes.tolist(), words.tolist(), strict=True):
        number = sum((word % 2**32) << 32 * i for i, word in enumerate(packed))
        assert number == sum(code << bits * i for i, code in enumerate(row))
    assert torch.equal(split_stream(words, bits, count), codes)
