"""Every product kernel, on numbers that none of them has to round.

Activations and zeros are small whole numbers, and scales are powers of two. So int8, int16 and
bfloat16 operands are exact, and each single result must match float64 as closely as float32 sums
allow. The tests sweep the sizes, and need not know where one kernel takes over from another.
"""

import itertools
from dataclasses import replace

import pytest
import torch

from hf_quant_kernels.blocks import Projection
from hf_quant_kernels.formats import FAMILIES, Format, Layout, nvfp4
from hf_quant_kernels.formats.compact import join_scales
from hf_quant_kernels.formats.weight import as_bytes
from hf_quant_kernels.samples import random_weight
from support.backends import DTYPES, compact
from support.random_blocks import BUILDS, FORMATS

SOME_TOKENS = [1, 2, 3, 7, 13, 15, 41, 131]
GROUP_SIZES = [16, 32, 64, 96, 128, 256, 512, -1]
ONE_FOR_EACH_KERNEL = [
    None,
    Format.of("int4", column_scale=True),
    Format.of("int3", 32, True),
    Format.of("int8"),
    Format.of("mxfp4"),
    Format.of("nvfp4"),
    Format.of("int4", activations="int8"),
    Format.of("int8", activations="int8"),
    compact(),
]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def powers_of_two(*shape):
    return 2.0 ** -torch.randint(4, shape)


def operands(fmt, dtype, tokens, rows, columns, experts=None):
    """Float32 activations, a weight with a bias, and that weight in float64."""
    stack = () if experts is None else (experts,)
    x = torch.randint(-127, 128, (tokens, columns)).float()
    x[:, columns // 2] = 127  # this makes the step of int8 activations a power of two
    x *= powers_of_two(tokens, 1)
    if fmt is None or not fmt.activations:
        # The int16 kernel rounds a row in segments, whose steps should differ.
        x *= powers_of_two(tokens, columns // 256 + 1).repeat_interleave(256, 1)[:, :columns]
    bias = torch.randint(-9, 10, (*stack, rows)).to(dtype)
    if fmt is None:
        weight = torch.randn(*stack, rows, columns).to(dtype)
        return x, Projection(weight, bias), weight.double()

    layout = Layout(fmt, rows, columns, experts)
    weight, grid = random_weight(layout, torch.default_generator), (*stack, rows, layout.groups)
    if fmt.is_compact:
        scales = join_scales(powers_of_two(*grid) * 128, powers_of_two(*stack, rows, 1) / 2**15)
        zeros = torch.randint(1 << fmt.element.bits, grid) << (8 - fmt.element.bits)
        weight = weight._replace(scales=scales, zeros=zeros.byte())
    elif fmt.is_nvfp4:
        scale_bytes = powers_of_two(*grid).to(torch.float8_e4m3fn).view(torch.uint8)
        row_scale = powers_of_two(*stack, rows, 1) / 256
        weight = weight._replace(scales=nvfp4.join_scales(scale_bytes, row_scale))
    elif not fmt.is_mx:
        scales = powers_of_two(*grid) / 256
        weight = weight._replace(scales=as_bytes(scales.to(getattr(torch, fmt.scale_dtype))))
    if not (fmt.symmetric or fmt.is_compact):
        weight = weight._replace(zeros=as_bytes(torch.randint(1 << fmt.element.bits, grid).half()))
    if fmt.column_scale:
        sizes, signs = powers_of_two(columns), torch.randn(*stack, columns).sign()
        x, weight = x / sizes, weight._replace(column_scale=as_bytes((sizes * signs).half()))
    return x, Projection(weight, bias), weight.decode().double()


def product(x, decoded, bias):
    """The result, and the error that float32 sums may give each of its entries."""
    x, bias = x.double(), bias.double()
    # A kernel may multiply by the codes and subtract the zeros afterwards, so a row whose codes
    # are close to its zeros is as uncertain as the largest row.
    size = x.norm(dim=1, keepdim=True) * decoded.norm(dim=1).max() + bias.abs()
    return x @ decoded.T + bias, 2e-6 * size


def check(fmt, dtype, token_counts, rows, columns):
    x, matrix, decoded = operands(fmt, dtype, max(token_counts), rows, columns)
    expected, bound = product(x, decoded, matrix.bias)
    for (isa, kernels), tokens in itertools.product(BUILDS.items(), token_counts):
        # Successive calls start at different tokens, so that a stale result cannot pass.
        error = kernels.projections(x[-tokens:], [matrix], dtype) - expected[-tokens:]
        wrong = (~(error.abs() <= bound[-tokens:])).nonzero()
        assert not len(wrong), (
            f"{isa}, {fmt}, {tokens} tokens by [{rows}, {columns}]: {len(wrong)} results are "
            f"wrong, first at (token, row) {wrong[:8].tolist()}"
        )


@every_dtype
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_number_of_tokens(fmt, dtype):
    around_tiles = [size + step for size in (48, 64, 96, 128, 192) for step in (-1, 0, 1)]
    check(fmt, dtype, [*range(1, 35), *around_tiles, 401], 11, 300)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("weights", [name for name in FAMILIES if not FAMILIES[name].is_fixed])
def test_every_group_size(weights, dtype):
    kinds = [(True, None)]
    if not FAMILIES[weights].element.is_float:
        kinds = itertools.product([True, False], [None, "int8"])
    for turn, ((symmetric, activations), size) in enumerate(itertools.product(kinds, GROUP_SIZES)):
        scale_dtype = ("float16", "bfloat16", "float32")[turn % 3]
        fmt = Format.of(weights, size, symmetric, scale_dtype, turn % 5 < 3, activations)
        check(fmt, dtype, SOME_TOKENS, 5, 601)
        if not symmetric and size > 0:
            check(replace(fmt, scale_dtype="compact"), dtype, SOME_TOKENS, 5, 601)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("fmt", ONE_FOR_EACH_KERNEL, ids=str)
def test_shapes_around_the_tiles_and_panels(fmt, dtype):
    for rows in (1, 2, 3, 4, 8, 9, 47, 48, 49, 203):
        check(fmt, dtype, SOME_TOKENS, rows, 70)
    for columns in (1, 15, 64, 127, 128, 129, 256, 257, 576, 1023, 1025, 2048, 4163):
        check(fmt, dtype, SOME_TOKENS, 9, columns)


@every_dtype
@pytest.mark.parametrize("fmt", FORMATS[1:], ids=str)
def test_experts_with_few_and_with_many_tokens_in_one_call(fmt, dtype, threads):
    counts = torch.tensor([5, 0, 1, 131, 2, 15, 29])
    ids = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    x, (weight, bias), decoded = operands(fmt, dtype, len(ids), 53, 300, len(counts))
    threads(2)
    for isa, kernels in BUILDS.items():
        out = kernels.experts(x.to(dtype), weight, ids, bias)
        for expert in range(len(counts)):
            expected, bound = product(x[ids == expert], decoded[expert], bias[expert])
            bound += expected.abs() * torch.finfo(dtype).eps / 2  # the result has this dtype
            assert ((out[ids == expert] - expected).abs() <= bound).all(), (isa, expert)
