"""The kernels for integer groups, and the gradient exchange on NCCL."""

import tempfile
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from gpu.steps import Machine, Result, Step, require_close
from hf_quant_integrations.accelerate import quantize_gradients
from hf_quant_kernels.choose import find_kernel
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.selfcheck import tensors_in, to_device
from hf_quant_kernels.triton.gradient_codec_variants import (
    READ_GROUP_SETTINGS,
    CodecSettings,
    small_group_arguments,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
VARIANTS = [
    # The gradient exchange's.
    (FP32, CodecSettings(4, "balanced", 64, BF16, is_ordered=True)),
    (FP32, CodecSettings(8, "balanced", 256)),
    # DeepSpeed's: long groups, then sizes that align with nothing.
    (FP16, CodecSettings(4, "symmetric", 4128, FP16, is_ordered=True)),
    (FP16, CodecSettings(8, "asymmetric", 2048, FP16, is_regrouped=True)),
    (FP16, CodecSettings(4, "asymmetric", 4130, FP16, is_regrouped=True)),
    (BF16, CodecSettings(8, "symmetric", 1)),
]
GROUP_CASES = [(op, *variant) for variant in VARIANTS for op in READ_GROUP_SETTINGS]


def describe(op: str, dtype: torch.dtype, settings: CodecSettings) -> str:
    name = str(dtype).removeprefix("torch.")
    return f"{op} int{settings.bits} {settings.mode} {name} size={settings.size}"


def group_steps(machine: Machine) -> Iterator[Step]:
    for case in GROUP_CASES[:3] if machine.tiny else GROUP_CASES:
        yield f"kernel {describe(*case)}", compare, *case
    yield "exchange on NCCL", exchange_on_nccl


def compare(machine: Machine, op: str, dtype: torch.dtype, settings: CodecSettings) -> Result:
    arguments = small_group_arguments(op, dtype, settings)
    kernel = find_kernel(op, machine.device, dtype, 1, None, "triton")
    actual = tensors_in(kernel(*(to_device(each, machine.device) for each in arguments)))
    pairs = zip(actual, tensors_in(OPERATIONS[op].reference(*arguments)), strict=True)
    return {"error": max(require_close(*pair, 0) for pair in pairs)}


def exchange_on_nccl(machine: Machine) -> Result:
    machine.require_gpus(2)
    ranks = torch.cuda.device_count() // 2 * 2
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, f"file://{folder}/store"), ranks)
    return {"ranks": ranks}


def _rank(rank: int, ranks: int, store: str) -> None:
    """The hook's mean must be near the true one, and the same on every rank."""
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store, timedelta(seconds=90), ranks, rank)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(999, 1, False, device="cuda"))
    quantize_gradients(model, bits=8, devices_per_node=2, backend="triton")
    for _ in range(3):
        x = torch.randn(1, 999, device="cuda")
        model.zero_grad()
        model(x).sum().backward()
        gradient = model.module.weight.grad
        first = gradient.clone()
        dist.broadcast(first, 0)
        dist.all_reduce(x)
        require_close(gradient, first, 0)
        require_close(gradient, x / ranks, 0.02)
    dist.destroy_process_group()
