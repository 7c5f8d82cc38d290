"""When the backend refuses, and the comparison with the reference on a kernel's first use."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import hf_quant_kernels.triton as backend
from hf_quant_kernels import BackendError, Layout
from hf_quant_kernels.choose import choose
from hf_quant_kernels.implementation import Fault
from hf_quant_kernels.selfcheck import sample_arguments
from hf_quant_kernels.triton import (
    LAYER_OPS,
    OPS,
    TritonImplementation,
    guard,
    launch,
    tiles,
    variants,
)
from support.backends import compact, on
from support.triton_calls import (
    DEVICE,
    INT4,
    W8A8,
    assert_matches,
    meta,
    meta_weight,
    request_for,
    unspecialized,
)

TRITON = TritonImplementation()
SMALL = Layout(INT4, 6, 64)


@pytest.fixture
def gpu(monkeypatch):
    """Check as on a GPU. `capturing`, `error` and `factor` set the scene; `checks` counts."""
    scene = SimpleNamespace(capturing=False, error=None, factor=1, checks=0)
    build, disagreement = guard.build, guard.disagreement

    def spoiled(*variant):
        def kernel(*arguments):
            if scene.error:
                raise scene.error
            return build(*variant)(*arguments) * scene.factor

        return kernel

    def counted(*arguments):
        scene.checks += 1
        return disagreement(*arguments)

    monkeypatch.setattr(guard, "_verdicts", {})
    monkeypatch.setattr(guard, "needs_check", lambda device: True)
    monkeypatch.setattr(guard, "is_capturing", lambda device: scene.capturing)
    monkeypatch.setattr(guard, "build", spoiled)
    monkeypatch.setattr(guard, "disagreement", counted)
    return scene


def test_triton_is_imported_only_on_use_and_may_be_missing():
    program = """
import sys, torch
from hf_quant_kernels import Request
from hf_quant_kernels.implementation import Fault
from hf_quant_kernels.triton import TritonImplementation

def refusal(device, named):
    request = Request("mx_dequant", torch.device(device), torch.float32, 1, named=named)
    return TritonImplementation().refusal(request)

assert refusal("cpu", False) and "triton" not in sys.modules
sys.modules["triton"] = None
for device in ("cpu", "cuda"):
    assert "cannot be imported" in refusal(device, True)
    assert isinstance(refusal(device, True), Fault) == (device == "cuda")
del sys.modules["triton"]
assert "TRITON_INTERPRET=1" in refusal("cpu", True)
"""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)


def test_auto_passes_over_the_interpreter():
    choice = choose(request_for("linear", SMALL, device=torch.device("cpu")), "auto")
    assert "GPU" in choice.passed_over["triton"]
    assert not isinstance(choice.passed_over["triton"], Fault)


def test_a_gpu_that_triton_cannot_serve_is_a_fault_with_its_cause(monkeypatch):
    def no_compiler():
        raise RuntimeError("Failed to find C compiler.")

    request = request_for("linear", SMALL, device=torch.device("cuda:0"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(launch, "stream_reader", no_compiler)
    monkeypatch.setattr(backend, "_start_fault", backend._start_fault.__wrapped__)
    for architecture, cause in [("sm_70", "sm_75 or later"), ("sm_90", "Failed to find.*Python.h")]:
        monkeypatch.setattr(backend, "card_of", lambda _, name=architecture: tiles.Card(name, 80))
        reason = TRITON.refusal(request)
        assert isinstance(reason, Fault)
        assert re.search(cause, reason)


def test_what_it_has_no_kernel_for():
    assert "float64" in TRITON.refusal(request_for("linear", SMALL, torch.float64))
    assert "activations" in TRITON.refusal(request_for("experts_block", Layout(W8A8, 6, 64, 2)))


# Whole layers are checked on their own weights; see test_layers.py.
@pytest.mark.parametrize("op", sorted(set(OPS) - {"head", *LAYER_OPS}))
def test_sound_kernels_pass_and_are_checked_once(op, gpu):
    is_packed = not op.startswith(("mx_", "quant_", "group_", "fit_", "coded_"))
    layout = replace(SMALL, experts=2 if op.startswith("experts") else None) if is_packed else None
    request = request_for(op, layout, torch.bfloat16, 16)
    assert TRITON.refusal(request) is None
    assert TRITON.refusal(request) is None
    assert gpu.checks == 1


@pytest.mark.parametrize("factor", [1, 2])
def test_compact_scales_get_a_check_of_their_own(factor, gpu):
    plain = replace(compact(), scale_dtype="float16")
    assert TRITON.refusal(request_for("linear", Layout(plain, 6, 96), torch.bfloat16, 16)) is None
    gpu.factor = factor
    reason = TRITON.refusal(request_for("linear", Layout(compact(), 6, 96), torch.bfloat16, 16))
    assert isinstance(reason, Fault) == (factor != 1)
    assert gpu.checks == 2


def test_layers_that_share_compiled_code_share_a_check():
    def key(rows, columns, tokens=4):
        request = request_for("linear", Layout(INT4, rows, columns), rows=tokens)
        return variants.variant_key(request, tiles.plan_for(request, tiles.INTERPRETER), None)

    assert key(4096, 4096) == key(14336, 3072, tokens=16)
    assert len({key(4096, 4096), key(4097, 4096), key(4096, 4100), key(4096, 4096, 64)}) == 4


@pytest.mark.parametrize(("op", "rows"), [("linear", 1), ("linear", 16), ("experts_block", 4096)])
@pytest.mark.parametrize("shape", [(8192, 8192), (1002, 4300), (1536, 576)])
def test_the_small_input_selects_the_same_code(op, rows, shape, monkeypatch):
    """Triton compiles for each integer that is 1, or is or is not a multiple of 16."""
    seen = []

    def record(self, grid, arguments):
        for name, each in zip(self.function.arg_names, arguments, strict=False):
            if name not in unspecialized(self):
                kind = (each == 1, each % 16 == 0) if isinstance(each, int) else None
                seen.append((name, getattr(each, "dtype", kind)))

    monkeypatch.setattr(launch.Launcher, "launch", record)
    layout = Layout(INT4, *shape, 8 if op == "experts_block" else None)
    request = request_for(op, layout, torch.bfloat16, rows)
    plan, settings = tiles.plan_for(request, tiles.INTERPRETER), variants.usual_settings(request)
    kernel = guard.build(request, plan, settings)
    kernel(*variants.small_arguments(request, plan, settings))
    small, seen[:] = list(seen), []
    x, weight = meta(rows, layout.columns), meta_weight(layout)
    if op == "linear":
        kernel(x, weight, None)
    else:
        down, ids = meta_weight(Layout.from_key(settings.down)), meta(rows, 2, dtype=torch.int64)
        kernel(x, weight, down, ids, meta(rows, 2), "silu")
    assert seen == small


def test_a_wrong_kernel_is_a_fault(gpu):
    gpu.factor = 1.1
    assert isinstance(TRITON.refusal(request_for("linear", SMALL)), Fault)
    with pytest.raises(BackendError, match="differs from the reference"):
        choose(request_for("linear", SMALL), "triton")


def test_a_kernel_that_does_not_compile_is_a_fault(gpu):
    gpu.error = RuntimeError("out of shared memory")
    reason = TRITON.refusal(request_for("linear", SMALL))
    assert isinstance(reason, Fault)
    assert "out of shared memory" in reason


@pytest.mark.parametrize("named", [True, False])
def test_a_choice_made_during_capture_is_checked_afterwards(named, gpu):
    request = replace(request_for("linear", SMALL), named=named)
    on_cpu = sample_arguments("linear", SMALL, torch.float32, 1)
    arguments = [on("triton", each) for each in on_cpu]
    gpu.capturing, gpu.factor = True, 2
    assert TRITON.refusal(replace(request, named=True)) is None
    kernel = TRITON.kernel(request)
    kernel(*arguments)
    assert gpu.checks == 0
    gpu.capturing = False
    if named:
        with pytest.raises(RuntimeError, match="differs from the reference"):
            kernel(*arguments)
    else:
        with pytest.warns(UserWarning, match="differs from the reference"):
            assert_matches("linear", kernel(*arguments), on_cpu)
    assert gpu.checks == 1


def test_settings_that_only_a_call_shows_get_their_own_check(gpu):
    request = request_for("quant_gmm", None, torch.int8, 16)
    assert TRITON.refusal(request) is None
    plan = tiles.plan_for(request, tiles.card_of(DEVICE))
    settings = variants.GroupedSettings(
        1, False, 32, torch.bfloat16, False, True, False, True, True
    )
    arguments = variants.small_arguments(request, plan, settings)
    assert variants.READ_SETTINGS["quant_gmm"](*arguments) == settings
    gpu.error = RuntimeError("cannot compile")
    with pytest.raises(RuntimeError, match=r"quant_gmm kernel failed.*cannot compile"):
        TRITON.kernel(request)(*(on("triton", each) for each in arguments))
    assert gpu.checks == 2
