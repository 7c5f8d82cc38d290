"""Fused decoder layers: their values, launches, replays, refusals and first-use check."""

from unittest import mock

import pytest
import torch

from gpu.layer_cases import LayerCase, layer_of
from gpu.layer_runs import BOUNDS, copy_to, layers_error
from hf_quant_kernels import BackendError, Format, Layout
from hf_quant_kernels.blocks import CacheSpan, KeyValueBuffer, Positions, Projection
from hf_quant_kernels.choose import find
from hf_quant_kernels.implementation import FailedCheck, NotFusable
from hf_quant_kernels.selfcheck import tensors_in, to_device
from hf_quant_kernels.triton import guard, launch
from hf_quant_kernels.triton.layers import CapturedLayers, stack
from support.backends import compact
from support.triton_calls import DEVICE, INT4, W4A8, meta, meta_weight, request_for
from support.triton_layers import LayerMaker

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
META = torch.device("meta")
in_the_interpreter = pytest.mark.skipif(DEVICE.type != "cpu", reason="tests/gpu does this on a GPU")


@pytest.fixture
def checked(monkeypatch):
    """Layers have their first-use check, as on a GPU."""
    monkeypatch.setattr(guard, "needs_check", lambda device: True)
    monkeypatch.setattr(guard, "is_trusted", lambda *_: True)  # a Linear's checks have their tests
    monkeypatch.setattr(stack, "_passed", set())
    monkeypatch.setattr(stack, "_faults", {})


def maker(seed, dtype, formats=(None,)):
    """Float weights are the quickest to interpret."""
    make = LayerMaker(seed, dtype, formats)
    make.unit = 16
    return make


def kernel_for(op, x):
    return find(op, DEVICE, x.dtype, x.shape[:2].numel(), None, "triton").kernel


@pytest.mark.parametrize(
    ("seed", "dtype", "formats", "shape", "cache", "experts"),
    [
        (1, BF16, [compact()], (2, 3), "growing", False),
        (2, FP32, [compact()], (1, 1), "static", True),
        (3, FP16, [INT4, compact(), None], (2, 1), "growing", False),
        (4, BF16, [Format.of("nvfp4")], (2, 1), "growing", True),
    ],
)
def test_a_layer_agrees_with_the_reference(seed, dtype, formats, shape, cache, experts):
    arguments = maker(seed, dtype, formats).call(*shape, cache, [experts])
    assert layers_error(arguments, DEVICE) < BOUNDS[dtype]


@in_the_interpreter
@pytest.mark.parametrize(("seed", "cache"), [(4, "growing"), (6, "quantized")])
def test_replays_give_each_layer_its_own_weights_and_cache(seed, cache, replayed):
    x, (layer,), positions, (span,) = maker(seed, FP32).call(1, 1, cache, [False])
    flipped = layer._replace(output=Projection(layer.output.weight.flip(0), layer.output.bias))
    arguments = x, [layer, flipped, layer], positions * 3, [span] * 3
    assert layers_error(arguments, DEVICE) < BOUNDS[FP32]
    assert replayed.count("rotary_append" if cache == "quantized" else "attend_and_append") == 3


def launches_of_a_stack(case, count):
    layer = layer_of(case, meta_weight, meta)
    kind = layer.buffer_kind(case.batch, BF16, META)
    span = CacheSpan(KeyValueBuffer.empty(kind, 100), 0, 90)
    x, angles = meta(case.batch, 1, layer.output.shape[0]), meta(1, 1, kind.key_size)
    layers = CapturedLayers(
        request_for("decoder_layers", None, BF16, case.batch, META), [layer] * count, None
    )
    with mock.patch.object(launch, "TESTED_VERSIONS", ()), launch.recording() as launches:
        layers(x, [Positions(angles, angles, None, False)] * count, [span] * count)
    return len(launches)


@pytest.mark.parametrize(
    ("case", "each", "once"),
    [
        (LayerCase("Llama-3-8B"), 8, 0),
        (LayerCase("Llama-3-8B", 16), 8, 0),
        (LayerCase("Phi-3-mini"), 8, 0),
        (LayerCase("Gemma-3-4B"), 8, 1),
        (LayerCase("Qwen3-30B-A3B"), 10, 1),
        (LayerCase("Qwen3-30B-A3B", 8), 10, 1),
        (LayerCase("Qwen3-30B-A3B", 16), 13, 1),
    ],
    ids=str,
)
def test_launches_of_each_layer_and_of_the_stack(case, each, once):
    assert [launches_of_a_stack(case, count) for count in (1, 3)] == [each + once, 3 * each + once]


def with_moe(layer, **changes):
    return layer._replace(mlp=layer.mlp._replace(**changes))


def with_down(layer, down):
    return with_moe(layer, experts=layer.mlp.experts._replace(down=down))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda layer: layer._replace(heads=layer.heads._replace(size=512)), "more than 256"),
        (
            lambda layer: with_moe(layer, router=layer.mlp.router._replace(uses_sigmoid=True)),
            "softmax",
        ),
        (lambda layer: with_down(layer, Projection(meta(128, 2048, 768))), "not quantized"),
        (
            lambda layer: with_down(layer, layer.mlp.experts.down._replace(bias=meta(128, 2048))),
            "biases",
        ),
        (
            lambda layer: layer._replace(output=Projection(meta_weight(Layout(W4A8, 2048, 4096)))),
            "activations",
        ),
        (lambda layer: layer._replace(output=Projection(meta(2048, 4096))), "more than 8 tokens"),
    ],
)
def test_what_no_kernel_can_run_is_refused_by_name(change, reason):
    layer = change(layer_of(LayerCase("Qwen3-30B-A3B"), meta_weight, meta))
    with pytest.raises(NotFusable, match=reason):
        CapturedLayers(request_for("decoder_layers", None, BF16, 16, META), [layer], None)


def test_more_than_sixteen_tokens_are_refused():
    with pytest.raises(BackendError, match="at most 16 tokens"):
        kernel_for("decoder_layers", meta(1, 17, 8))


def test_a_misaligned_weight_is_refused():
    x, (layer,), *rest = to_device(maker(7, FP32).call(1, 1, "static", [False]), DEVICE)
    weight = layer.output.weight
    shifted = weight.new_empty(weight.numel() + 1)[1:].view_as(weight)
    with pytest.raises(NotFusable, match="multiple of 16"):
        kernel_for("static_layers", x)(x, [layer._replace(output=Projection(shifted))], *rest)


def test_a_full_static_cache_gives_nan_and_is_not_written():
    x, layers, positions, (span,) = to_device(maker(7, FP32).call(1, 1, "static", [False]), DEVICE)
    span.position.fill_(span.keys.shape[2])
    (before,) = copy_to(DEVICE, [span])
    assert kernel_for("static_layers", x)(x, layers, positions, [span]).isnan().all()
    assert all(map(torch.equal, span, before))


@in_the_interpreter
def test_a_kind_of_layer_is_checked_once_and_never_in_a_capture(checked, replayed, monkeypatch):
    x, layers, *rest = maker(7, FP32).call(1, 1, "static", [False])
    kernel = kernel_for("static_layers", x)
    with (
        mock.patch.object(guard, "is_capturing", return_value=True),
        pytest.raises(NotFusable, match="captured"),
    ):
        kernel(x, layers, *rest)
    assert not replayed
    kernel(x, layers, *rest)
    assert replayed.count("attend_and_append") == 2
    monkeypatch.setattr(guard, "is_capturing", lambda device: True)
    assert layers_error((x, layers, *rest), DEVICE) < BOUNDS[FP32]
    assert replayed.count("attend_and_append") == 3


def test_weights_whose_results_underflow_in_float16_pass_the_check(checked):
    x, (layer,), *rest = to_device(maker(7, FP16).call(1, 1, "static", [False]), DEVICE)
    faint = tuple(Projection(each.weight / 4096) for each in layer.mlp.up)
    kernel_for("static_layers", x)(x, [layer._replace(mlp=layer.mlp._replace(up=faint))], *rest)
    assert stack._passed and not stack._faults


@pytest.mark.parametrize(
    ("broken", "reason"),
    [("add_and_norm", "norm kernel differs"), ("join_parts", "attention kernel differs")],
)
def test_a_wrong_kernel_is_refused_before_anything_is_written(broken, reason, checked, monkeypatch):
    real = launch.Launcher.launch

    def slightly_wrong(self, grid, arguments):
        real(self, grid, arguments)
        if self.function.__name__ == broken:
            tensors_in(arguments)[-1].mul_(1.05)

    monkeypatch.setattr(launch.Launcher, "launch", slightly_wrong)
    x, layers, positions, spans = to_device(maker(7, FP32).call(1, 1, "static", [False]), DEVICE)
    before, kernel = copy_to(DEVICE, spans), kernel_for("static_layers", x)
    with pytest.warns(UserWarning, match=reason), pytest.raises(FailedCheck):
        kernel(x, layers, positions, spans)
    assert all(map(torch.equal, tensors_in(spans), tensors_in(before)))
    with pytest.raises(NotFusable, match=reason):  # and now without another check or warning
        kernel(x, layers, positions, spans)
