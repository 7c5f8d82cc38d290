"""The search's Triton kernels, against the route that defines their result."""

import pytest
import torch

from hf_quant import methods
from hf_quant.config.recipe import make_recipe
from hf_quant.methods import quantize_weight, require_finite, whole_stack
from hf_quant_kernels import BackendError
from support.backends import device_of, needs_triton, relative_error
from support.simulated_devices import simulated_devices
from support.simulated_triton import interpret_launches

pytestmark = needs_triton


@pytest.fixture(autouse=True)
def few_starts(monkeypatch):
    """The interpreter's time goes by the starts, and two show that the best one is kept."""
    for module in (whole_stack, methods.search):
        monkeypatch.setattr(module, "starts_for", lambda *_, **__: ((1.0, 1.0), (0.9, 0.95)))


@pytest.fixture
def checked(monkeypatch):
    """The names of the weights that the safeguards had to look at."""
    names, check = [], methods._check_and_store

    def watched(name, *rest):
        names.append(name)
        return check(name, *rest)

    monkeypatch.setattr(methods, "_check_and_store", watched)
    return names


def weight_of(*shape):
    torch.manual_seed(0)
    return (torch.randn(shape) * (torch.randn(shape[-1]) / 2).exp()).bfloat16()


def pack(weight, backend, weights="int4", **settings):
    recipe = make_recipe(weights, **settings)._replace(backend=backend)
    return quantize_weight(backend, weight, recipe.layout(weight.shape, weight.dtype), recipe)


def on_triton(weight, **settings):
    return pack(weight.to(device_of("triton")), "triton", **settings).map(torch.Tensor.cpu)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weights": "int3", "group_size": 96},
        {"weights": "int6", "symmetric": True},
        {"weights": "int8"},
        {"weights": "fp6_e3m2"},
        {"portable": True},
    ],
    ids=str,
)
def test_the_kernels_store_what_the_search_defines(settings, checked):
    weight = weight_of(2, 17, 192 if "portable" in settings else 150).mT.contiguous().mT
    weight[0, 1], weight[1, :, 2] = 0, 0
    actual, expected = on_triton(weight, **settings), pack(weight, "torch", **settings)
    assert checked == ["torch"] and actual.layout == expected.layout
    # Near ties may give a few groups another grid.
    for got, wanted in zip(actual.tensors, expected.tensors, strict=True):
        assert got is wanted is None or (got == wanted).float().mean() > 0.98
    errors = [relative_error(each.decode(), weight) for each in (actual, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)


@pytest.mark.parametrize("trouble", ["on a grid", "one huge weight", "tiny"])
def test_the_safeguards_take_over_where_they_are_needed(trouble, checked):
    weight, settings = weight_of(17, 128).float(), {}
    if trouble == "on a grid":
        weight = torch.randint(-8, 8, weight.shape) / 64
    elif trouble == "one huge weight":
        weight[3, 5] = 1e5
    else:
        weight, settings = weight * 1e-9, {"group_size": 64}
    actual, expected = on_triton(weight, **settings), pack(weight, "torch", **settings)
    assert checked == ["triton", "torch"] and actual.layout == expected.layout
    assert relative_error(actual.decode(), expected.decode()) < 1e-2


def test_kernels_that_fail_their_first_use_are_not_used(monkeypatch):
    from hf_quant_kernels.triton import guard

    run = whole_stack._run

    def spoilt(*arguments):
        grids, packed, is_safe = run(*arguments)
        return grids, packed._replace(qweight=packed.qweight ^ 1), is_safe

    monkeypatch.setattr(guard, "needs_check", lambda device: True)
    monkeypatch.setattr(guard, "fault", lambda *_: None)
    monkeypatch.setattr(whole_stack, "_fault", whole_stack._fault.__wrapped__)
    on_triton(weight_of(4, 32))
    monkeypatch.setattr(whole_stack, "_run", spoilt)
    with pytest.raises(BackendError, match="times the reference's error"):
        on_triton(weight_of(4, 32))


@pytest.mark.skipif(torch.cuda.is_available(), reason="simulates a GPU")
def test_a_stack_takes_as_few_launches_as_a_matrix(monkeypatch):
    counts = set()
    with simulated_devices(monkeypatch) as gpus:
        interpret_launches(monkeypatch, gpus)
        for shape in ((16, 64), (6, 16, 64)):
            weight = weight_of(*shape).to("cuda")
            gpus.launches.clear(), gpus.waits.clear()
            require_finite("weight", weight)
            assert pack(weight, "auto").qweight.is_cuda
            counts.add((len(gpus.launches), len(gpus.waits)))
    ((launches, waits),) = counts
    assert launches <= 40 and waits == 3
