"""The quantized cache's blocks, and attention over them on each backend, against float64."""

import pytest
import torch

from hf_quant_kernels.blocks import Scoring
from hf_quant_kernels.choose import find_kernel
from hf_quant_kernels.formats.cache_codes import BlockLayout, CodedSpan
from hf_quant_kernels.implementation import Request
from hf_quant_kernels.reference import attention as reference
from hf_quant_kernels.triton.attention_variants import attention_settings
from hf_quant_kernels.triton.tiles import Card
from support import exact_blocks as exact
from support.backends import DTYPES, device_of, needs_triton, on, relative_error, tolerance
from support.random_blocks import BUILDS, KERNELS, Maker, assert_all_close

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_width = pytest.mark.parametrize("bits", [4, 8])


def encoded(keys, values, bits, first=0, spare=0):
    layout = BlockLayout(bits, keys.shape[3], values.shape[3], keys.dtype)
    count = keys.shape[2] // 64
    blocks = torch.full((*keys.shape[:2], count + spare, layout.words), -1, dtype=torch.int32)
    layout.encode(keys, values, blocks[:, :, :count])  # the spare blocks read as NaN
    return CodedSpan(blocks, layout, first, 64 * count)


def decoded(coded):
    blocks, layout = coded.blocks[:, :, : coded.end // 64], coded.layout
    return [
        each(blocks)[:, :, coded.first :] for each in (layout.decode_keys, layout.decode_values)
    ]


def test_the_stored_form_of_a_block():
    """Each number here is its own code plus its row's zero, as every scale is just over 1."""
    codes = (torch.arange(64)[:, None] + 3 * torch.arange(16)) % 16
    keys, values = codes + 100.0 * torch.arange(16), codes - 2.0 * torch.arange(64)[:, None]
    block = encoded(keys[None, None], values[None, None], 4).blocks.flatten()
    key_grids, key_words, value_grids, value_words = block.split([32, 128, 128, 128])
    for grids, zeros in (
        (key_grids, 100.0 * torch.arange(16)),
        (value_grids, -2.0 * torch.arange(64)),
    ):
        expected = torch.cat([torch.ones_like(zeros), zeros])
        torch.testing.assert_close(grids.view(torch.float32), expected, rtol=1e-6, atol=1e-5)
    for words, matrix in ((key_words, codes.T), (value_words, codes)):
        rows = [
            words.view(-1, matrix.shape[1])[row // 8] >> 4 * (row % 8) & 15
            for row in range(len(matrix))
        ]
        assert torch.equal(torch.stack(rows), matrix.int())


@every_dtype
@every_width
@pytest.mark.parametrize("size", [1e-6, 1.0, 100.0])
def test_no_number_moves_by_more_than_half_a_step_of_its_own_row(size, bits, dtype):
    keys, values = torch.randn(2, 2, 3, 128, 24) * size
    keys[..., 3] *= 100
    keys[..., 5] += 300 * size
    keys[..., 6], values[:, :, 9] = 7 * size, 0
    keys, values = keys.to(dtype), values.to(dtype)
    limits = torch.finfo(dtype)
    for given, back, axis in zip(
        (keys, values), decoded(encoded(keys, values, bits)), (3, 4), strict=True
    ):
        given, back = (each.double().unflatten(2, (2, 64)) for each in (given, back))
        step = (given.amax(axis, True) - given.amin(axis, True)) / (2**bits - 1)
        step = step * (1 + 2 * limits.eps) + 2 * limits.smallest_normal * limits.eps
        assert (
            (back - given).abs() <= step / 2 + given.abs().amax(axis, True) * 1e-6 + 1e-29
        ).all()


def test_a_blocks_first_key_is_kept_almost_exactly():
    keys = torch.randn(1, 2, 64, 32).half()
    back, _ = decoded(encoded(keys, keys, 4))
    assert relative_error(back[:, :, 0], keys[:, :, 0]) < 5e-3
    assert 0.05 < relative_error(back[:, :, 1], keys[:, :, 1]) < 0.15


@pytest.mark.parametrize("padding", [2, 40, 64, 81])
def test_so_is_the_first_key_after_left_padding(padding):
    keys = torch.randn(2, 2, 128, 32)
    keys[1, :, :padding] = torch.randn(2, 1, 32)
    back, _ = decoded(encoded(keys, keys, 4))
    for row, first in enumerate((0, padding)):
        assert relative_error(back[row, :, first], keys[row, :, first]) < 1e-6


def attention_call(make, tokens, blocks, size, value_size):
    """The arguments of a kernel, and the exact result."""
    batch, key_heads = make.randint(1, 2), make.randint(1, 2)
    heads, floats = key_heads * make.either(1, 2, 3, 4, 7), tokens + make.either(0, 5, 130)
    old = (make.normal(batch, key_heads, 64 * blocks, each) for each in (size, value_size))
    first = make.either(0, 0, make.randint(0, 64 * blocks), 64 * blocks)
    coded = encoded(*old, make.either(4, 8), first, spare=make.randint(0, 1))
    new = [make.strided(batch, key_heads, floats, each) for each in (size, value_size)]
    mask = make.mask(batch, heads, tokens, coded.length + floats) if make.random() < 0.6 else None
    query = make.strided(batch, heads, tokens, size)
    rest = mask, make.either(True, False), make.scoring(heads, size)
    whole = (torch.cat(each, 2) for each in zip(decoded(coded), new, strict=True))
    return (query, coded, *new, *rest), exact.attention(query, *whole, *rest)


@every_dtype
@pytest.mark.parametrize("tokens", [1, 3, 16, 17, 40])
def test_lengths_around_the_runs_and_tiles(tokens, dtype):
    for blocks in (1, 2, 4, 5, 9):
        make = Maker(100 * tokens + blocks + DTYPES.index(dtype) * 10, dtype)
        sizes = make.sample(range(8, 80, 8), 2)
        assert_all_close(
            "coded_attention", *attention_call(make, tokens, blocks, *sizes), tolerance(dtype)
        )


@pytest.mark.parametrize("tokens", [1, 17])
def test_every_head_size(tokens):
    for size in [*range(8, 257, 8), 512]:
        make = Maker(size + tokens, DTYPES[size // 8 % 3])
        call = attention_call(make, tokens, 2, size, make.either(size, 64))
        assert_all_close("coded_attention", *call, tolerance(make.dtype))


@needs_triton
@pytest.mark.parametrize(
    ("seed", "tokens", "blocks", "size", "value_size"),
    [
        (0, 1, 9, 32, 32),
        (1, 1, 2, 256, 256),
        (2, 3, 5, 80, 24),
        (3, 17, 2, 64, 128),
        (4, 2, 1, 8, 8),
    ],
)
def test_triton(seed, tokens, blocks, size, value_size):
    make = Maker(seed, DTYPES[seed % 3])
    arguments, expected = attention_call(make, tokens, blocks, size, value_size)
    kernel = find_kernel("coded_attention", device_of("triton"), make.dtype, tokens, None, "triton")
    assert relative_error(kernel(*on("triton", arguments)), expected) < tolerance(make.dtype)


@needs_triton
def test_triton_with_the_small_tiles_of_an_old_card():
    from hf_quant_kernels.triton.coded_attention import build_attention

    arguments, expected = attention_call(Maker(5, torch.float16), 2, 2, 40, 136)
    request = Request("coded_attention", device_of("triton"), torch.float16, 2)
    kernel = build_attention(request, attention_settings(*arguments), Card("sm_75", 2))
    assert relative_error(kernel(*on("triton", arguments)), expected) < tolerance(torch.float16)


@pytest.mark.parametrize("size", [256, 512])
def test_the_largest_codes_and_factors_overflow_no_integer_sum(size):
    keys = torch.ones(1, 1, 64, size, dtype=torch.bfloat16)
    keys[:, :, 0] = 0  # so that every other key has the top code in every channel
    coded, query = encoded(keys, keys, 8), torch.ones(1, 1, 1, size, dtype=torch.bfloat16)
    arguments = query, coded, query * 0, query * 0, None, False, Scoring(1.0)
    assert_all_close("coded_attention", arguments, query.double(), tolerance(torch.bfloat16))


@pytest.mark.parametrize("tokens", [2, 17])
@pytest.mark.parametrize("spoiled", range(2), ids=["key", "value"])
@pytest.mark.parametrize("number", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_its_own_head_alone(number, spoiled, tokens):
    query, *old = (torch.rand(1, 2, length, 8).bfloat16() for length in (tokens, 64, 64))
    old[spoiled][0, 0, 20, 3] = number
    for kernels in KERNELS.values():
        out = kernels.coded_attention(
            query, encoded(*old, 4), query, query, None, True, Scoring(1.0)
        )
        assert not out[0, -1, 0].isfinite().all()
        assert out[:, :, 1].isfinite().all()


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("tokens", [1, 17])
def test_the_result_does_not_depend_on_the_thread_count(tokens, isa, threads):
    arguments, _ = attention_call(Maker(tokens, torch.bfloat16), tokens, 13, 24, 40)
    results = []
    for count in (1, 3):
        threads(count)
        results.append(BUILDS[isa].coded_attention(*arguments))
    assert torch.equal(*results)


def test_the_reference_decodes_a_tile_at_a_time(monkeypatch):
    keys, sizes, decode = torch.randn(1, 1, 64 * 20, 8), [], BlockLayout._decode

    def spy(layout, stored, rows):
        sizes.append(stored.shape[2])
        return decode(layout, stored, rows)

    monkeypatch.setattr(BlockLayout, "_decode", spy)
    one = keys[:, :, :1]
    reference.coded_attention(one, encoded(keys, keys, 4), one, one, None, False, Scoring(1.0))
    assert max(sizes) == reference.TILE_BLOCKS
    assert sum(sizes) == 2 * 20


@pytest.mark.parametrize("seed", range(6))
def test_the_reference_scores_a_long_turn_a_few_tokens_at_a_time(seed, monkeypatch):
    arguments, expected = attention_call(Maker(seed, torch.float32), 40, 2, 16, 24)
    query, coded, keys = arguments[:3]
    per_token, tokens = query.shape[:2].numel() * (coded.length + keys.shape[2]), []

    def spy(products, *rest, weights=reference._weights):
        tokens.append(products.shape[2])
        return weights(products, *rest)

    monkeypatch.setattr(reference, "_weights", spy)
    monkeypatch.setattr(reference, "SCORES_AT_ONCE", 16 * per_token)
    actual = reference.coded_attention(*arguments)
    assert tokens == [16, 16, 8]
    assert relative_error(actual, expected) < tolerance(torch.float32)
