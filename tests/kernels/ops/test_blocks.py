"""Fused products, MLPs, experts and layers, on each build and on the reference, against float64."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_quant_kernels.blocks import ClampedGate, Mlp, Moe, Projection, Router
from hf_quant_kernels.gates import GATES
from hf_quant_kernels.selfcheck import map_tensors
from support import exact_blocks as exact
from support.backends import DTYPES, relative_error, tolerance
from support.random_blocks import (
    BUILDS,
    FLOAT_ACTIVATIONS,
    FORMATS,
    INT8_ACTIVATIONS,
    KERNELS,
    Maker,
    assert_all_close,
)

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_build = pytest.mark.parametrize("isa", BUILDS)


def block_tolerance(make):
    """Inside a block, an int8 activation at a rounding boundary may take the next code. That moves
    it by 1/127 of its row's largest, but happens to few of them."""
    is_rounded = any(fmt in INT8_ACTIVATIONS for fmt in make.formats)
    return max(tolerance(make.dtype), 2e-3 if is_rounded else 0)


@every_dtype
def test_float_linear(dtype):
    for tokens in range(1, 17):
        make = Maker(tokens, dtype, [None])
        columns = make.either(1, 7, 64, 333)
        x, matrix = make.normal(tokens, columns), make.projection(make.randint(1, 150), columns)
        expected = exact.projections(x, [matrix])
        assert_all_close("float_linear", (x, *matrix), expected, tolerance(dtype))


@every_dtype
@pytest.mark.parametrize("tokens", [1, 15, 131])
def test_projections_of_every_format_side_by_side(tokens, dtype):
    makers = [Maker(seed, dtype, [fmt]) for seed, fmt in enumerate(FORMATS)]
    matrices = [make.projection(make.randint(3, 60), 300) for make in makers]
    x = torch.randn(tokens, 300)
    for name, kernels in KERNELS.items():
        parts = kernels.projections(x, matrices, dtype).split([m.shape[0] for m in matrices], 1)
        for fmt, matrix, part in zip(FORMATS, matrices, parts, strict=True):
            # A float16 model's products are float32 ones.
            bound = tolerance(dtype if dtype is torch.bfloat16 else torch.float32)
            assert relative_error(part, exact.projections(x, [matrix])) < bound, (name, fmt)


def check_feed_forward(make, tokens, width, block):
    x = make.normal(tokens, width, dtype=make.either(make.dtype, torch.float32))
    op = "moe_block" if isinstance(block, Moe) else "gated_mlp"
    expected = exact.feed_forward(x, block)
    assert_all_close(op, (x, block, make.dtype), expected, block_tolerance(make))


@every_dtype
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_an_mlp_and_experts_in_each_format(fmt, dtype):
    make = Maker(3 * FORMATS.index(fmt) + DTYPES.index(dtype), dtype, [fmt])
    width = make.randint(20, 150)
    for block in (make.mlp(width), make.moe(width)):
        check_feed_forward(make, make.either(1, 2, 7, 16, 17), width, block)


@every_dtype
@pytest.mark.parametrize("tokens", [1, 9, 384, 385, 800])
def test_mixed_formats(tokens, dtype):
    make = Maker(tokens, dtype, [*FORMATS, None, None, None])
    for block in (make.mlp(33), make.moe(33)):
        check_feed_forward(make, tokens, 33, block)


@pytest.mark.parametrize("gate", [*GATES, ClampedGate(1.702, 7.0)], ids=str)
def test_each_gate_from_tiny_to_huge_inputs(gate):
    for half in (1, 3, 4, 8, 9, 16, 17, 33):
        block = Mlp((Projection(torch.eye(2 * half)),), Projection(torch.eye(2 * half, half)), gate)
        x = torch.randn(40, 2 * half) * torch.logspace(-6, 6, 40).unsqueeze(1)
        expected = exact.gated_mlp(x, block)
        for kernels in KERNELS.values():
            error = kernels.gated_mlp(x, block, x.dtype) - expected
            size = x.abs().amax(1, keepdim=True)
            assert (error.abs() <= 1e-6 * size * (size + 1)).all()


def routing_of(kernels, logits, **settings):
    """The weight that each expert gets. Expert e gives a 1 in column e, whatever its input."""
    count = logits.shape[1]
    up = Projection(torch.zeros(count, 2, count), torch.ones(count, 2))
    experts = Mlp((up,), Projection(torch.eye(count).unsqueeze(2)), "relu")
    settings.setdefault("projection", Projection(torch.eye(count)))
    router = Router(**{"top_k": 2, "normalizes": False, **settings})
    return kernels.moe_block(logits, Moe(router, experts), torch.float32), router


@pytest.mark.parametrize("name", KERNELS)
def test_routers(name):
    for seed in range(60):
        settings = Maker(seed, torch.float32).router(1)._asdict()
        logits = torch.randn(20, settings.pop("projection").shape[0])
        weights, router = routing_of(KERNELS[name], logits, **settings)
        assert relative_error(weights, exact.routing(logits, router)) < 1e-6


@every_build
@pytest.mark.parametrize("uses_sigmoid", [False, True])
@pytest.mark.parametrize(("groups", "top_groups"), [(1, 1), (6, 1), (6, 3)])
def test_of_experts_and_groups_that_tie_the_first_is_picked(groups, top_groups, uses_sigmoid, isa):
    logits = torch.randint(2, (50, 18)).float()
    logits[0] = 0
    settings = {"uses_sigmoid": uses_sigmoid, "groups": groups, "top_groups": top_groups}
    weights, router = routing_of(BUILDS[isa], logits, **settings)
    assert weights[0].nonzero().flatten().tolist() == [0, 1]
    assert relative_error(weights, exact.routing(logits, router)) < 1e-6


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("uses_sigmoid", [False, True])
def test_a_router_with_extreme_logits(uses_sigmoid, name):
    logits = torch.tensor([[1e4, -1e4, 9999, -200], [-300, -1e30, 5, -400], [0, -90, -1e38, 200]])
    weights, router = routing_of(KERNELS[name], logits, normalizes=True, uses_sigmoid=uses_sigmoid)
    assert relative_error(weights, exact.routing(logits, router)) < 1e-6


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("uses_sigmoid", [False, True])
@pytest.mark.parametrize("groups", [1, 3])
def test_one_nan_score_shows_in_the_result(groups, uses_sigmoid, name):
    for expert in range(9):
        bias = torch.zeros(9).index_fill(0, torch.tensor(expert), torch.nan)
        settings = {"projection": Projection(torch.eye(9), bias), "uses_sigmoid": uses_sigmoid}
        weights, _ = routing_of(KERNELS[name], torch.randn(5, 9), groups=groups, **settings)
        assert weights.isnan().all()


@every_dtype
@pytest.mark.parametrize("name", KERNELS)
def test_a_token_that_is_not_finite_keeps_to_itself(name, dtype):
    make = Maker(0, dtype)
    x, block = make.normal(9, 40), make.moe(40)
    x[0, 3], x[1, 39] = torch.nan, torch.inf
    out = KERNELS[name].moe_block(x, block, dtype)
    assert not out[:2].isfinite().any()
    assert relative_error(out[2:], exact.moe_block(x[2:], block)) < tolerance(dtype)


def run_layers(kernels, x, layers, positions, spans):
    """Runs on copies of the spans, and returns those too."""
    spans = map_tensors(torch.clone, spans)
    return kernels.decoder_layers(x, layers, positions, spans), spans


def check_layers(make, batch, tokens):
    arguments = make.layers_call(batch, tokens)
    expected, caches = exact.decoder_layers(*arguments)
    bound = 2 * block_tolerance(make)  # there are two layers
    for name, kernels in KERNELS.items():
        out, spans = run_layers(kernels, *arguments)
        assert out.dtype == make.dtype
        assert relative_error(out, expected) < bound, name
        for span, (keys, values) in zip(spans, caches, strict=True):
            assert relative_error(span.keys[:, :, -tokens:], keys[:, :, -tokens:]) < bound, name
            assert relative_error(span.values, values) < bound, name
            assert all(each.isfinite().sum() == keys.numel() for each in span.buffer[:2])


@every_dtype
@pytest.mark.parametrize(
    ("batch", "tokens"), [(1, 1), (8, 1), (3, 5), (1, 16), (1, 17), (17, 1), (1, 385), (5, 157)]
)
def test_layers_of_mixed_formats(batch, tokens, dtype):
    seed = 100 * batch + 3 * tokens + DTYPES.index(dtype)
    check_layers(Maker(seed, dtype, [*FLOAT_ACTIVATIONS, None, None]), batch, tokens)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_layers_in_each_format(fmt):
    seed = FORMATS.index(fmt)
    # A rounded cache or a rounded product would move many int8 activations to the next code.
    dtype = torch.float32 if fmt in INT8_ACTIVATIONS else DTYPES[seed % 3]
    check_layers(Maker(seed, dtype, [fmt]), 2, 2)


@every_build
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (4, 3), (3, 131)])
def test_layers_do_not_depend_on_the_thread_count(batch, tokens, dtype, isa, threads):
    arguments, results = Maker(tokens, dtype, FORMATS).layers_call(batch, tokens, 150), []
    for count in (1, 2, 5):
        threads(count)
        out, spans = run_layers(BUILDS[isa], *arguments)
        results.append(torch.cat([out.flatten(), *(span.keys.flatten() for span in spans)]))
    assert all(torch.equal(results[0], each) for each in results[1:])


@every_build
def test_python_threads_share_captured_layers(isa, threads):
    x, layers, positions, spans = Maker(0, torch.bfloat16, FORMATS).layers_call(2, 4, 150)
    captured = BUILDS[isa].capture("decoder_layers", layers)

    def run(factor):
        torch.set_num_threads(2)  # each Python thread has its own setting
        return captured(x * factor, positions, map_tensors(torch.clone, spans))

    factors = range(1, 25)
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(run, factors))
    assert all(map(torch.equal, together, map(run, factors)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_runs_layers_after_its_parent_has_used_threads(threads):
    kernels, arguments = next(iter(BUILDS.values())), Maker(0, torch.float32).layers_call(1, 2)
    threads(2)
    expected = kernels.decoder_layers(*arguments)

    def run():
        assert torch.equal(kernels.decoder_layers(*arguments), expected)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_long_prompt_returns_to_python_between_slow_layers(monkeypatch):
    kernels = next(iter(BUILDS.values()))
    x, layers, positions, spans = Maker(0, torch.float32).layers_call(1, 20)
    captured = kernels.capture("decoder_layers", layers * 3)
    native_call, counts, results = captured._run, [], []
    captured._run = lambda *arguments: counts.append(arguments[-1]) or native_call(*arguments)
    for seconds in (0, 1e6):
        monkeypatch.setattr("hf_quant_kernels.native.blocks.SECONDS_IN_A_CALL", seconds)
        results.append(captured(x, positions * 3, spans * 3))
    assert counts == [1] * 3 * len(layers) + [1, 3 * len(layers) - 1]
    assert torch.equal(*results)
