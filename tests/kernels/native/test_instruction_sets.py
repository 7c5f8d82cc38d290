"""Each installed build that this machine can run."""

import pytest
import torch

from hf_quant_kernels.formats import FAMILIES, Format, Layout
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.selfcheck import sample_arguments
from support.backends import DTYPES, compact, relative_error, tolerance
from support.random_blocks import BUILDS

# With 40 bfloat16 tokens, the others run the 16-bit integer kernel: see test_int16_kernel.py.
FLOAT_KERNEL_BUILDS = [isa for isa in BUILDS if isa not in ("avx2", "avx512", "avx512_no_vnni")]
FORMATS = [
    *(Format.of(name, column_scale=not FAMILIES[name].is_fixed) for name in FAMILIES),
    Format.of("int4", 16, True, "bfloat16"),
    Format.of("int3", 96, scale_dtype="float32"),
    *(Format.of(name, activations="int8") for name in ("int2", "int4", "int6", "int8")),
    Format.of("int8", 32, False, activations="int8"),
    compact(),
    compact("int5", 16, activations="int8"),
]


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.parametrize("isa", BUILDS)
def test_results_are_right_and_do_not_depend_on_the_thread_count(isa, fmt, threads):
    kernels = BUILDS[isa]
    float32, bfloat16, float16 = DTYPES
    cases = [("linear", 1, DTYPES), ("linear", 2, DTYPES), ("linear", 41, [float16])]
    cases += [("linear", 203, [float32, bfloat16]), ("embedding", 20, [bfloat16])]
    # With 14 tokens each on average, some experts take the wide kernel and some the narrow one.
    cases += [("experts", 14, [float32]), ("experts", 42, [bfloat16])]
    if not fmt.activations:
        cases += [("experts_block", 14, [float16]), ("experts_block", 42, [bfloat16])]
    for op, rows, dtypes in cases:
        for dtype in dtypes:
            arguments = sample_arguments(
                op, Layout(fmt, 150, 1100, 3 if "experts" in op else None), dtype, rows
            )
            results = []
            for count in (1, 3):
                threads(count)
                results.append(getattr(kernels, op)(*arguments))
            threads(1)
            assert torch.equal(*results)
            assert relative_error(results[0], OPERATIONS[op].reference(*arguments)) < tolerance(
                dtype
            )


@pytest.mark.parametrize("isa", BUILDS)
def test_every_sixteen_bit_result_rounds_as_torch_does(isa):
    kernels = BUILDS[isa]
    count = 2**16
    bias = torch.arange(count, dtype=torch.int32).mul(2**16 + 2**12).view(torch.float32)
    layout = Layout(Format.of("int8"), count, 32)
    for dtype in DTYPES[1:]:
        x, weight, _ = sample_arguments("linear", layout, dtype, 1)
        every = torch.arange(count).short().view(dtype)
        for each in (bias, every):
            out = kernels.linear(x * 0, weight, each)[0]
            torch.testing.assert_close(out, each.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("isa", FLOAT_KERNEL_BUILDS)
def test_many_bfloat16_tokens_are_multiplied_unrounded(isa):
    """Nearly every result is the exact product's nearest bfloat16. That also shows which kernel
    ran: on bfloat16 instructions the weights are the twin's, and elsewhere they are float32."""
    kernels = BUILDS[isa]
    layout = Layout(Format.of("int4", column_scale=True), 150, 1100)
    x, weight, _ = sample_arguments("linear", layout, torch.bfloat16, 40)
    has_bfloat16 = isa in ("amx", "avx512_bf16")
    decoded = kernels.dequantize(weight, torch.bfloat16 if has_bfloat16 else torch.float32)
    nearest = (x.double() @ decoded.double().T).bfloat16()
    assert (kernels.linear(x, weight, None) == nearest).float().mean() > 0.99


@pytest.mark.parametrize("isa", FLOAT_KERNEL_BUILDS)
def test_many_bfloat16_tokens_meet_the_largest_weights_without_overflow(isa):
    kernels = BUILDS[isa]
    layout = Layout(Format.of("int4", 64, True, "float32", column_scale=False), 12, 256)
    x, weight, _ = sample_arguments("linear", layout, torch.bfloat16, 40)
    weight.tensors[1].view(torch.float32).fill_(1.999 * 2.0**124)  # times -8, it rounds to -inf
    arguments = x * 2.0**-100, weight, None
    expected = OPERATIONS["linear"].reference(*arguments)
    assert relative_error(kernels.linear(*arguments), expected) < tolerance(torch.bfloat16)


@pytest.mark.parametrize("isa", BUILDS)
def test_a_long_experts_block_does_not_depend_on_the_order_of_its_tokens(isa):
    """It runs in two steps, and an expert's share of one step may be too few for a kernel."""
    kernels = BUILDS[isa]
    layout = Layout(Format.of("int4"), 16, 8192, 48)
    x, up, down, ids, routing, gate = sample_arguments(
        "experts_block", layout, torch.bfloat16, 1200
    )
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    assert torch.equal(
        kernels.experts_block(x, up, down, ids, routing, gate)[order],
        kernels.experts_block(x[order], up, down, ids[order], routing[order], gate),
    )
