"""What is launched, and where. On meta tensors nothing runs, and reading a value would raise."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_quant_kernels import Layout
from hf_quant_kernels.choose import find_kernel
from hf_quant_kernels.selfcheck import sample_arguments
from hf_quant_kernels.triton import LAYER_OPS, OPS, launch, operations, tiles, variants
from support.backends import compact, on
from support.triton_calls import (
    DEVICE,
    INT4,
    W4A8,
    W8A8,
    meta,
    meta_weight,
    request_for,
    unspecialized,
)

H100 = tiles.Card("sm_90", 132)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


@pytest.fixture
def dry(monkeypatch):
    """Lists each launch's kernel, constants and options, in place of running it."""
    seen = []

    def record(self, grid, arguments):
        assert len(arguments) + len(self.constants) == len(self.function.arg_names)
        seen.append((self.function.__name__, *self.constants.items(), *self.options.items()))

    monkeypatch.setattr(launch.Launcher, "launch", record)
    monkeypatch.setattr(operations, "card_of", lambda device: H100)
    return seen


def build(op, layout, rows, device=DEVICE):
    request = request_for(op, layout, torch.bfloat16, rows, device)
    plan, settings = tiles.plan_for(request, H100), variants.usual_settings(request)
    return operations.build(request, plan, settings), (request, plan, settings)


def call_experts(op, fmt, experts, tokens):
    up, down = Layout(fmt, 1536, 2048, experts), Layout(fmt, 2048, 768, experts)
    kernel, _ = build(op, up, 8 * tokens)
    x, ids, up = meta(tokens, 2048), meta(tokens, 8, dtype=torch.int64), meta_weight(up)
    if op == "experts":
        return kernel(x, up, ids.view(-1), None)
    return kernel(x, up, meta_weight(down), ids, meta(tokens, 8), "silu")


@pytest.mark.parametrize("tokens", [1, 512])
@pytest.mark.parametrize(
    ("op", "fmt"),
    [
        *(("experts_block", fmt) for fmt in (INT4, compact())),
        *(("experts", fmt) for fmt in (INT4, W8A8, W4A8)),
    ],
)
def test_work_on_the_host_does_not_grow_with_experts(op, fmt, tokens, dry):
    counts = []
    for experts in (8, 128):
        dry.clear()
        with Operations() as dispatched:
            call_experts(op, fmt, experts, tokens)
        counts.append((len(dry), len(dispatched.seen)))
    assert counts[0] == counts[1]
    assert 1 <= counts[0][0] <= (3 if tokens == 1 else 6)


def test_the_grouped_matmul_is_one_launch(dry):
    kernel, variant = build("quant_gmm", None, 300)
    meta_device = torch.device("meta")
    arguments = variants.small_arguments(*variant)
    kernel(*(each.to(meta_device) if torch.is_tensor(each) else each for each in arguments))
    assert [name for name, *_ in dry] == ["grouped_matmul"]


@pytest.mark.parametrize("fmt", [INT4, compact(), W4A8, W8A8], ids=str)
def test_all_batch_sizes_share_a_few_kernels(fmt, dry):
    layout = Layout(fmt, 4096, 4096)
    for rows in [*range(1, 70), *range(70, 4097, 61), 4096]:
        build("linear", layout, rows)[0](meta(rows, 4096), meta_weight(layout), None)
    assert len(set(dry)) <= 8


def test_triton_does_not_specialize_on_counts_of_rows(monkeypatch):
    """Any integer that differs between two batch sizes must be exempt, or each would compile."""
    seen = []
    monkeypatch.setattr(launch.Launcher, "launch", lambda *call: seen.append(call))
    for tokens in (260, 512):
        call_experts("experts_block", INT4, 8, tokens)
        call_experts("experts", W8A8, 8, tokens)
    half = len(seen) // 2
    for (launcher, _, first), (_, _, second) in zip(seen[:half], seen[half:], strict=True):
        pairs = zip(launcher.function.arg_names, first, second, strict=False)
        varying = {name for name, a, b in pairs if isinstance(a, int) and a != b}
        assert varying <= unspecialized(launcher)


@pytest.mark.parametrize("rows", [1, 16, 4096])
@pytest.mark.parametrize("op", [op for op in OPS if op not in LAYER_OPS])
def test_every_launch_runs_on_the_requests_device(op, rows, monkeypatch):
    current, devices = [0], []

    @contextlib.contextmanager
    def switch(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    monkeypatch.setattr(operations, "card_of", lambda device: H100)
    monkeypatch.setattr(launch.Launcher, "launch", lambda *_: devices.append(current[-1]))
    is_packed = not op.startswith(("mx_", "quant_", "group_", "fit_", "coded_"))
    layout = Layout(INT4, 8, 1024, 2 if op.startswith("experts") else None) if is_packed else None
    kernel, variant = build(op, layout, rows, torch.device("cuda:1"))
    kernel(*variants.small_arguments(*variant))
    assert set(devices) == {1}
    assert current == [0]


def test_compiled_code_is_reused_only_for_arguments_of_the_same_kind(monkeypatch):
    calls = []

    class Compiled:
        def __getitem__(self, grid):
            return lambda *arguments: calls.append(("direct", grid, arguments[1:]))

    def dispatch(*arguments, **options):
        calls.append("dispatch")
        return Compiled()

    class Function(SimpleNamespace):
        def __getitem__(self, grid):
            return dispatch

    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.version, "hip", None)
    launcher = launch.Launcher(Function(arg_names=["x", "n", "TILE"]), torch.device("cpu"), TILE=4)
    x = torch.zeros(8)
    kinds = [(x, 32), (x[1:], 32), (x.half(), 32), (None, 32), (x, 33), (x, 1), (x, 1 << 31)]
    for arguments in kinds:
        launcher((2, 1), *arguments)
    launcher((3, 1), x[4:], 48)
    assert calls == ["dispatch"] * len(kinds) + [("direct", (3, 1, 1), (48, 4))]
    monkeypatch.setattr(launch, "VERSION", (4, 0))
    launcher((3, 1), x[4:], 48)
    assert calls[-1] == "dispatch"


def test_no_tensor_outlives_a_call():
    layout = Layout(INT4, 7, 64)
    x, weight, bias = (
        on("triton", each) for each in sample_arguments("linear", layout, torch.float32, 3)
    )
    kernel = find_kernel("linear", DEVICE, x.dtype, 3, layout, "triton")
    alive = [weakref.ref(each) for each in (kernel(x, weight, bias), x, bias, *weight.tensors)]
    del x, weight, bias
    gc.collect()
    assert [each() for each in alive] == [None] * 7
