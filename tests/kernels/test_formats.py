import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_quant_kernels.formats import FAMILIES, Format, Layout
from hf_quant_kernels.formats.bitstream import join_stream, split_stream
from hf_quant_kernels.formats.elements import FP8_E4M3, decode_float, encode_float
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
