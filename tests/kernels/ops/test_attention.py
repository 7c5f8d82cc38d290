"""Attention and the steps around it, on each build and on the reference, against float64."""

import pytest
import torch

from hf_quant_kernels.blocks import Norm, Scoring
from support import exact_blocks as exact
from support.backends import DTYPES, relative_error, tolerance
from support.random_blocks import BUILDS, KERNELS, Maker, assert_all_close

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# Up to 16 tokens take one kernel, and more take another, which some builds have for bfloat16 too.
every_kernel = pytest.mark.parametrize(
    ("tokens", "dtype"), [(3, torch.float32), (20, torch.float32), (20, torch.bfloat16)], ids=str
)


def attention_call(make, tokens, length, size, value_size):
    batch, key_heads = make.randint(1, 2), make.randint(1, 3)
    heads = key_heads * make.either(1, 2, 3, 7)
    query = make.strided(batch, heads, tokens, size)
    keys, values = (make.strided(batch, key_heads, length, each) for each in (size, value_size))
    mask = make.mask(batch, heads, tokens, length) if make.random() < 0.7 else None
    is_causal = length >= tokens and make.either(True, False)
    return (
        make.either(query, query.float()),
        keys,
        values,
        mask,
        is_causal,
        make.scoring(heads, size),
    )


def check_attention(*arguments):
    bound = tolerance(arguments[0].dtype)
    assert_all_close("attention", arguments, exact.attention(*arguments), bound)


@every_dtype
@pytest.mark.parametrize("tokens", [1, 2, 5, 16, 17, 50])
def test_lengths_around_the_block_sizes(tokens, dtype):
    for length in (1, 3, 17, 63, 64, 65, 127, 128, 129, 256, 257, 390):
        make = Maker(1000 * tokens + length + DTYPES.index(dtype) * 400, dtype)
        check_attention(*attention_call(make, tokens, length, *make.sample(range(1, 70), 2)))


@pytest.mark.parametrize("tokens", [2, 17])
def test_every_head_size(tokens):
    for size in range(1, 257):
        make = Maker(size + tokens, DTYPES[size % 3])
        check_attention(*attention_call(make, tokens, 19, size, make.either(size, 257 - size)))


@every_dtype
def test_a_long_prompt_with_a_sliding_window(dtype):
    make = Maker(0, dtype)
    behind = torch.arange(30, 420).unsqueeze(1) - torch.arange(420)
    tensors = make.normal(1, 4, 390, 16), make.normal(1, 2, 420, 16), make.normal(1, 2, 420, 16)
    for mask in (None, (behind < 70)[None, None]):
        check_attention(*tensors, mask, True, Scoring(0.25))


@every_kernel
@pytest.mark.parametrize("sinks", [None, torch.zeros(2)])
@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_a_query_that_sees_nothing_gives_zeros(hidden, sinks, tokens, dtype):
    query, keys = torch.randn(2, 2, tokens, 8).to(dtype), torch.randn(2, 1, 140, 8).to(dtype)
    mask = torch.full((2, 1, tokens, 140), hidden)
    mask[1, :, 1] = hidden is False
    for kernels in KERNELS.values():
        out = kernels.attention(query, keys, keys, mask, False, Scoring(1.0, None, sinks))
        assert torch.equal(out.flatten(2).any(2), mask[:, 0, :, 0] != hidden)


@every_kernel
def test_a_hidden_key_does_not_count_even_if_it_is_nan(tokens, dtype):
    query = torch.randn(1, 2, tokens, 8).to(dtype)
    keys, values = torch.randn(2, 1, 1, 140, 8).to(dtype)
    mask = (torch.arange(140) % 50 > 0).view(1, 1, 1, -1)
    rest = values, mask, True, Scoring(1.0, 5.0)
    spoiled = keys.masked_fill(~mask.mT, torch.nan)
    assert_all_close(
        "attention", (query, spoiled, *rest), exact.attention(query, keys, *rest), tolerance(dtype)
    )


@every_kernel
@pytest.mark.parametrize("spoiled", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("number", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_its_own_head_alone(number, spoiled, tokens, dtype):
    tensors = [torch.rand(1, 2, length, 8).to(dtype) for length in (tokens, 140, 140)]
    expected = exact.attention(*tensors, None, False, Scoring(1.0))
    tensors[spoiled][0, 0, -1, 3] = number
    for kernels in KERNELS.values():
        out = kernels.attention(*tensors, None, False, Scoring(1.0))
        assert not out[0, -1, 0].isfinite().all()
        assert relative_error(out[:, :, 1], expected[:, :, 1]) < tolerance(dtype)


@every_kernel
@pytest.mark.parametrize("soft_cap", [None, 30.0])
def test_scores_far_beyond_the_range_of_the_exponential(soft_cap, tokens, dtype):
    """The scores are whole numbers, which float32 holds exactly."""
    query, keys = (torch.randint(-60, 60, (1, 2, n, 8)).to(dtype) for n in (tokens, 300))
    scoring = Scoring(1.0, soft_cap, torch.tensor([-1e4, 7e3]))
    check_attention(query, keys, torch.randn(1, 2, 300, 8).to(dtype), None, True, scoring)


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("tokens", [1, 16, 17, 130])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_attention_does_not_depend_on_the_thread_count(dtype, tokens, isa, threads):
    query, *rest = attention_call(Maker(tokens, dtype), tokens, 700, 24, 40)
    arguments, results = (query.to(dtype), *rest), []
    for count in (1, 3):
        threads(count)
        results.append(BUILDS[isa].attention(*arguments))
    assert torch.equal(*results)


@every_dtype
def test_rotary_append_writes_the_last_positions_and_nothing_else(dtype):
    for seed, size in enumerate([*range(1, 36), 64, 80, 96, 128, 255, 256]):
        make = Maker(seed, dtype)
        batch, tokens, heads = make.randint(1, 3), make.randint(1, 5), make.heads(size)
        width = (heads.query_heads + 2 * heads.key_heads) * size
        qkv = make.normal(batch, tokens, width, dtype=torch.float32)
        arguments = qkv.clone(), heads, *make.angles(batch, tokens, size)
        query, *appended = exact.split_heads(*arguments)
        for kernels in KERNELS.values():
            cache = [make.strided(batch, heads.key_heads, 2 + tokens, size) for _ in appended]
            earlier = [each[:, :, :2].clone() for each in cache]
            assert relative_error(kernels.rotary_append(*arguments, *cache), query) < 1e-6
            assert torch.equal(arguments[0], qkv)
            for tensor, old, new in zip(cache, earlier, appended, strict=True):
                assert torch.equal(tensor[:, :, :2], old)
                assert relative_error(tensor[:, :, 2:], new) < tolerance(dtype)
                assert tensor._base.isfinite().sum() == tensor.numel()


def test_norms():
    for size in [*range(1, 36), 576, 4099]:
        make = Maker(size, torch.float32)
        residual, x = make.normal(2, make.either(1, 9), size * make.randint(1, 3))
        norm, given = make.norm(size), torch.stack([residual, x])
        assert_all_close("pre_norm", (x, norm), exact.norm(x, norm), 1e-6)
        for after in (norm, None):
            expected = residual + 0.3 * exact.norm(x, after)
            assert_all_close("post_norm", (residual, x, after, 0.3), expected, 1e-6)
        assert torch.equal(torch.stack([residual, x]), given)


def test_a_norm_of_extreme_rows():
    x, norm = torch.randn(6, 37), Norm(torch.ones(37), 1e-6)
    x *= torch.tensor([0, 1e-30, 1e17, 1, 1, 1]).unsqueeze(1)
    x[3, 36], x[4, 0] = torch.nan, torch.inf
    for kernels in KERNELS.values():
        out, expected = kernels.pre_norm(x, norm), exact.norm(x, norm).float()
        torch.testing.assert_close(out, expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("isa", BUILDS)
def test_a_bfloat16_prompt_is_as_exact_as_pytorchs_attention(isa):
    """Only the builds with bfloat16 instructions round the softmax's weights, as PyTorch does."""
    make = Maker(0, torch.bfloat16)
    tensors = [make.normal(1, 2, 300, 128) for _ in range(3)]
    arguments = *tensors, None, True, Scoring(128**-0.5)
    expected, out = exact.attention(*arguments), BUILDS[isa].attention(*arguments)
    pytorchs = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
    error, their_error = ((each - expected).norm() for each in (out, pytorchs.transpose(1, 2)))
    assert error < 1.05 * their_error
    is_nearest = (out == expected.bfloat16()).float().mean()
    assert (is_nearest < 0.9) if isa in ("amx", "avx512_bf16") else (is_nearest > 0.99)
