"""Paths that only this backend has. The suite over all backends covers formats and shapes."""

from dataclasses import replace

import pytest
import torch

from hf_quant_kernels import Format, Layout, PackedWeight
from hf_quant_kernels.choose import find_kernel
from hf_quant_kernels.formats import FAMILIES, nvfp4
from hf_quant_kernels.formats.compact import join_scales, split_scales
from hf_quant_kernels.formats.weight import as_bytes, pack_codes, round_values
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.selfcheck import sample_arguments
from hf_quant_kernels.triton import operations, products, tiles
from support.backends import compact, equal_scales, on, relative_error, tolerance
from support.triton_calls import (
    DEVICE,
    INT4,
    W4A8,
    W8A8,
    assert_matches,
    names,
    request_for,
    run,
)

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
NVFP4 = Format.of("nvfp4")


@pytest.mark.parametrize("group_size", [16, 32, 64, 96, 128, 256, -1])
@pytest.mark.parametrize(
    ("weights", "rows", "activations"),
    [("int4", 1, None), ("int4", 5, None), ("int3", 5, None), ("int5", 5, "int8")],
)
def test_group_sizes(group_size, weights, rows, activations):
    fmt = Format.of(weights, group_size, column_scale=True, activations=activations)
    layout = Layout(fmt, 7, 500)
    arguments = sample_arguments("linear", layout, F32, rows)
    assert_matches("linear", run("linear", layout, F32, rows, arguments), arguments)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "gfx942"])
@pytest.mark.parametrize(
    ("fmt", "rows"),
    [
        *((INT4, 3), (Format.of("mxfp4"), 40), (replace(W4A8, group_size=16), 3), (W8A8, 130)),
        *((compact(), 3), (compact(), 40)),
    ],
    ids=str,
)
def test_the_plans_of_other_cards(architecture, fmt, rows):
    request = request_for("linear", Layout(fmt, 7, 200), F16, rows)
    plan = tiles.plan_for(request, tiles.Card(architecture, 2))
    arguments = sample_arguments("linear", request.layout, F16, rows)
    actual = operations.build(request, plan)(*(on("triton", each) for each in arguments))
    assert_matches("linear", actual, arguments)


@pytest.mark.parametrize("held", [1, 2])
@pytest.mark.parametrize("weights", ["int2", "int6", "int8"])
def test_either_operand_order_gives_the_product(weights, held):
    request = request_for("linear", Layout(Format.of(weights, 16), 7, 100), F16, 3)
    plan = replace(tiles.plan_for(request, tiles.card_of(DEVICE)), held=held)
    arguments = sample_arguments("linear", request.layout, F16, 3)
    actual = operations.build(request, plan)(*(on("triton", each) for each in arguments))
    assert_matches("linear", actual, arguments)


def test_one_row_takes_several_steps_and_one_launch(launches):
    layout = Layout(INT4, 9, 9001)
    arguments = sample_arguments("linear", layout, BF16, 1)
    run("linear", layout, BF16, 1, arguments)
    launches.clear()
    assert_matches("linear", run("linear", layout, BF16, 1, arguments), arguments)
    assert names(launches) == ["one_row"]


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    ("weights", "group_size"),
    [*((name, None) for name in FAMILIES), ("int3", 96), ("int4", 32), ("int6", 256)],
)
def test_a_few_rows_take_one_launch(weights, group_size, dtype, launches):
    fmt = Format.of(weights, group_size, column_scale=not FAMILIES[weights].is_fixed)
    layout = Layout(fmt, 19, 592)
    arguments = sample_arguments("linear", layout, dtype, 3)
    assert_matches("linear", run("linear", layout, dtype, 3, arguments), arguments)
    assert set(names(launches)) == {"few_rows"}


@pytest.mark.parametrize(
    ("fmt", "dtype", "rows", "kernel", "scales_first"),
    [
        (compact(), BF16, 1, "one_row", False),
        (compact(), BF16, 16, "few_rows", True),
        (compact(), F16, 16, "few_rows", False),
        (compact("int3", 16), BF16, 3, "few_rows", True),
        (compact("int3"), F16, 3, "many_rows", False),
        (compact(), BF16, 17, "many_rows", True),
        (compact(), F16, 17, "many_rows", False),
        (compact(activations="int8"), BF16, 3, "many_rows", False),
        (NVFP4, BF16, 1, "one_row", False),
        (NVFP4, F16, 16, "few_rows", True),
        (NVFP4, BF16, 17, "many_rows", True),
        (NVFP4, F32, 3, "many_rows", False),
    ],
    ids=str,
)
def test_byte_scales_take_the_fused_kernels(fmt, dtype, rows, kernel, scales_first, launches):
    """The rows take several steps, each of which loads the next one's scales, or two parts."""
    layout = Layout(fmt, 5, 1136)
    arguments = sample_arguments("linear", layout, dtype, rows)
    assert_matches("linear", run("linear", layout, dtype, rows, arguments), arguments)
    products = [launcher for launcher, _, _ in launches if "CODE" in launcher.constants]
    assert [each.function.__name__ for each in products] == [kernel]
    assert getattr(products[0].constants.get("FEED"), "scales_first", False) == scales_first


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("weights", ["int2", "int3", "int4", "int5", "int6", "int8"])
def test_16_bits_hold_every_code_minus_a_compact_zero_exactly(weights, dtype, launches):
    layout = Layout(compact(weights, 64, column_scale=False), 256, 16)
    _, weight, _ = sample_arguments("linear", layout, dtype, 1)
    ones, zeros = torch.ones(256, 1), torch.arange(256).byte()[:, None]
    weight = weight._replace(scales=join_scales(ones, ones), zeros=zeros)
    actual = run("linear", layout, dtype, 16, (torch.eye(16, dtype=dtype), weight, None))
    assert torch.equal(actual.float(), weight.decode().T)
    assert names(launches) == ["few_rows"]


@pytest.mark.parametrize(
    ("dtype", "rows", "kernel"), [(BF16, 16, "few_rows"), (F16, 17, "many_rows")]
)
def test_16_bits_hold_every_nvfp4_code_times_its_byte_exactly(dtype, rows, kernel, launches):
    layout = Layout(NVFP4, 254, 16)
    scale_bytes = torch.tensor([byte for byte in range(256) if byte % 128 != 127]).byte()
    scales = nvfp4.join_scales(scale_bytes[:, None].expand(-1, 2), torch.ones(254, 1))
    codes = pack_codes(torch.arange(16).byte().expand(254, -1), layout)
    weight, x = PackedWeight(layout, codes, scales, None, None), torch.eye(rows, 16, dtype=dtype)
    actual = run("linear", layout, dtype, rows, (x, weight, None))
    assert torch.equal(actual[:16].float(), weight.decode().T)
    assert names(launches)[-1] == kernel


@pytest.mark.parametrize(("weight_power", "x_power"), [(-24, 13), (20, -12)])
@pytest.mark.parametrize(
    ("op", "rows", "kernel"),
    [
        *(("linear", 1, "one_row"), ("linear", 5, "few_rows"), ("linear", 17, "many_rows")),
        *(("linear", 260, "expand"), ("input_gradient", 260, "expand")),
        ("input_gradient", 5, "input_gradient"),
    ],
)
def test_float16_with_compact_rows_outside_its_range(
    op, rows, kernel, weight_power, x_power, launches
):
    layout = Layout(compact(), 7, 96)
    x, weight, last = sample_arguments(op, layout, F16, rows)
    multiples, row_scale = split_scales(weight.scales)
    row_scale *= 2.0 ** (weight_power - torch.arange(7)[:, None] % 3)
    weight = weight._replace(scales=join_scales(multiples, row_scale))
    bias = last / 256 if op == "linear" and x_power > 0 else None
    arguments = x * 2.0**x_power, weight, bias
    assert_matches(op, run(op, layout, F16, rows, arguments), arguments)
    assert names(launches)[-1] == kernel
    assert not tiles.plan_for(request_for(op, layout, F16, rows), tiles.INTERPRETER).in_float32


@pytest.mark.parametrize("weights", FAMILIES)
def test_bfloat16_holds_every_code_exactly(weights):
    """With scales of 1, each row of the identity reads one column of codes."""
    fmt = Format.of(weights, symmetric=True)
    layout = Layout(fmt, 128, 16)
    _, weight, _ = sample_arguments("linear", layout, BF16, 1)
    weight = weight._replace(scales=equal_scales(layout, 1))
    actual = run("linear", layout, BF16, 16, (torch.eye(16, dtype=BF16), weight, None))
    assert torch.equal(actual.float(), weight.decode().T)


def test_one_row_of_16_bit_integers_keeps_the_inputs_range():
    """Each run has a step of its own. The last input would round up to 2**15 on too small a one."""
    layout = Layout(compact(column_scale=False), 9, 96)
    x, weight, _ = sample_arguments("linear", layout, BF16, 1)
    for factor in (2.0**-100, 2.0**110):
        arguments = x * factor, weight, None
        assert_matches("linear", run("linear", layout, BF16, 1, arguments), arguments)
    for bad in (torch.nan, torch.inf):
        arguments = x.index_fill(1, torch.tensor([70]), bad), weight, None
        assert run("linear", layout, BF16, 1, arguments).isnan().all()
    layout = Layout(compact(), 9, 32)
    x, weight, _ = sample_arguments("linear", layout, torch.float16, 1)
    weight.column_scale.view(torch.float16).fill_(1 + 2**-10)
    arguments = torch.full_like(x, 2 - 2**-9), weight, None
    assert_matches("linear", run("linear", layout, torch.float16, 1, arguments), arguments)


def test_a_few_rows_do_not_depend_on_each_other():
    layout = Layout(INT4, 9, 2112)
    x, weight, bias = sample_arguments("linear", layout, BF16, 16)
    whole = run("linear", layout, BF16, 16, (x, weight, bias))
    assert torch.equal(run("linear", layout, BF16, 2, (x[:2], weight, bias)), whole[:2])


@pytest.mark.parametrize("settings", [{}, *OPERATIONS["fit_grids"].variants], ids=str)
def test_the_search_finds_the_references_grids(settings, launches):
    groups, importance, *rest = sample_arguments("fit_grids", None, F32, 1, **settings)
    # Three copies of a group have its grid, and take the kernel two steps, the last one partial.
    groups, importance = groups.repeat(1, 1, 3), importance.repeat(1, 3)
    groups[0, 0], groups[1, 0], groups[2] = 0, 3, groups[2] * 1e30
    arguments = groups, importance, *rest
    kernel = find_kernel("fit_grids", DEVICE, F32, len(groups), None, "triton")
    actual = kernel(*on("triton", arguments))
    expected, sizes = OPERATIONS["fit_grids"].reference(*arguments), groups.abs().amax(-1)
    # Every start fits a constant group equally well, so only its decoded value is compared.
    scale, offset = (each[1, 0].cpu() for each in actual)
    assert (round_values((3 - offset) / scale, rest[0]) * scale + offset - 3).abs() < 1e-5
    sizes[1, 0] = torch.inf
    for got, wanted in zip(actual, expected, strict=True):
        assert ((got.cpu() - wanted).abs() <= 1e-5 * sizes).all()
    assert set(names(launches)) == {"fit_grids"}


def test_split_sums_do_not_depend_on_other_rows(launches):
    layout = Layout(INT4, 9, 2100)
    x, weight, bias = sample_arguments("linear", layout, F32, 9)
    whole = run("linear", layout, F32, 9, (x, weight, bias))
    assert names(launches)[-3:] == ["prepare", "many_rows", "add_parts"]
    assert_matches("linear", whole, (x, weight, bias))
    assert torch.equal(run("linear", layout, F32, 2, (x[:2], weight, bias)), whole[:2])


@pytest.mark.parametrize("op", ["linear", "input_gradient"])
@pytest.mark.parametrize(("fmt", "dtype"), [(INT4, F32), (compact(), F16)], ids=str)
def test_large_batches_decode_in_slabs(op, fmt, dtype, launches, monkeypatch):
    monkeypatch.setattr(operations, "SLAB_WEIGHTS", 1)
    layout = Layout(fmt, 270, 40)
    arguments = sample_arguments(op, layout, dtype, 300)
    assert_matches(op, run(op, layout, dtype, 300, arguments), arguments)
    assert names(launches)[-2:] == ["expand", "expand"]


@pytest.mark.parametrize("op", ["linear", "input_gradient"])
@pytest.mark.parametrize("rows", [1, 5, 260])
def test_float16_with_weights_below_its_range(op, rows):
    layout = Layout(replace(INT4, scale_dtype="float32"), 7, 64)
    x, weight, _ = sample_arguments(op, layout, F16, rows)
    arguments = x * 8000, weight._replace(scales=as_bytes(weight.float_scales() * 1e-7)), None
    assert_matches(op, run(op, layout, F16, rows, arguments), arguments)


@pytest.mark.parametrize("rows", [1, 5])
def test_float16_inputs_that_overflow_with_their_column_scale(rows):
    layout = Layout(INT4, 7, 64)
    x, weight, _ = sample_arguments("linear", layout, F16, rows)
    weight = weight._replace(
        scales=as_bytes((weight.float_scales() / 256).half()),
        column_scale=as_bytes(torch.full((64,), 8.0, dtype=F16)),
    )
    arguments = x.sign() * 6e4, weight, None
    assert_matches("linear", run("linear", layout, F16, rows, arguments), arguments)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(
    ("fmt", "columns"),
    [(INT4, 70), (INT4, 80), (compact(), 70), (compact(), 80), (W4A8, 70), (W8A8, 70)],
    ids=str,
)
def test_each_row_has_its_own_range(fmt, columns, dtype):
    layout = Layout(fmt, 31, columns)  # with fewer results, a row's could all be small by chance
    x, weight, _ = sample_arguments("linear", layout, dtype, 7)
    x *= torch.tensor([1e-30, 1, 1e5, 1e30, 0, 1, 1], dtype=dtype)[:, None]
    x[5, 3], x[6, 69] = torch.nan, torch.inf
    actual = run("linear", layout, dtype, 7, (x, weight, None))
    expected = OPERATIONS["linear"].reference(x, weight, None)
    assert max(map(relative_error, actual[:5], expected[:5])) < tolerance(dtype)
    assert not actual[5:].isfinite().any()


@pytest.mark.parametrize("assignments", [6, 48])
@pytest.mark.parametrize("fmt", [INT4, compact(), Format.of("mxfp4"), NVFP4, W4A8, W8A8], ids=str)
def test_empty_and_unknown_experts(fmt, assignments, launches):
    layout = Layout(fmt, 7, 70, 4)
    x, weight, _, bias = sample_arguments("experts", layout, F32, assignments // 2)
    ids = torch.tensor([3, -1, 3, 1 << 40, 0, 3]).repeat(assignments // 6)
    actual = run("experts", layout, F32, assignments, (x, weight, ids, bias))
    assert_matches("experts", actual, (x, weight, ids, bias))
    assert not actual[(ids < 0) | (ids > 3)].any()
    assert ("sort_rows" in names(launches)) == (assignments == 48)
    assert (names(launches)[-1] == "grouped_matmul") == fmt.is_w8a8
    arguments = torch.randn(assignments, 7), weight, ids
    assert_matches(
        "input_gradient", run("input_gradient", layout, F32, assignments, arguments), arguments
    )


def test_the_sort_is_stable_across_its_blocks():
    ids = torch.randint(-1, 7, (2500,))
    route = products.RowRouter(
        DEVICE, tiles.TilePlan("many_rows", 16, route="counts"), Layout(INT4, 1, 1, 5)
    )
    counts, order, _ = route(ids.to(DEVICE), len(ids), 5)
    keys = torch.where((ids >= 0) & (ids < 5), ids, 5)
    assert torch.equal(order.cpu().long(), keys.argsort(stable=True))
    assert torch.equal(counts.cpu(), keys.bincount())


@pytest.mark.parametrize(("tokens", "sorts"), [(1, 0), (6, 1)])
def test_a_block_sorts_once_and_ignores_the_routing_of_unknown_ids(tokens, sorts, launches):
    layout = Layout(INT4, 6, 7, 2)
    x, up, down, ids, routing, _ = sample_arguments("experts_block", layout, F32, 2 * tokens)
    ids[0, 1], routing[0, 1] = 2, 0
    arguments = x, up, down, ids, routing, "gelu_tanh"
    actual = run("experts_block", layout, F32, 2 * tokens, arguments)
    assert_matches("experts_block", actual, arguments)
    launches.clear()
    routing[0, 1] = torch.nan
    assert torch.equal(run("experts_block", layout, F32, 2 * tokens, arguments), actual)
    assert names(launches).count("sort_rows") == sorts


def test_the_lookup_masks_unknown_ids():
    layout = Layout(INT4, 7, 300)
    _, weight, _ = sample_arguments("embedding", layout, F32, 1)
    actual = run("embedding", layout, F32, 4, (torch.tensor([6, 7, -1, 1 << 40]), weight, F32))
    assert torch.equal(actual[0], weight.decode()[6])
    assert not actual[1:].any()
