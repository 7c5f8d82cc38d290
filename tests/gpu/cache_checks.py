"""Attention over a quantized cache."""

from collections.abc import Iterator

import torch

from gpu.steps import Machine, Result, Step, require_close, tolerance
from hf_quant_kernels.choose import find_kernel
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.selfcheck import to_device
from hf_quant_kernels.triton.attention_variants import AttentionSettings, small_attention_arguments

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ATTENTION_CASES = [
    (BF16, AttentionSettings(4, 64, 64)),
    (BF16, AttentionSettings(8, 128, 128, torch.bool)),
    (BF16, AttentionSettings(4, 256, 256, BF16, has_soft_cap=True)),
    (FP16, AttentionSettings(4, 128, 128, FP16, sinks_dtype=FP16)),
    (FP16, AttentionSettings(8, 32, 32)),
    (FP32, AttentionSettings(4, 40, 72, FP32, True, FP32)),
]


def describe_attention(dtype: torch.dtype, settings: AttentionSettings) -> str:
    name = str(dtype).removeprefix("torch.")
    return f"coded_attention int{settings.bits} {name} size={settings.key_size}"


def cache_steps(machine: Machine) -> Iterator[Step]:
    for case in ATTENTION_CASES[:1] if machine.tiny else ATTENTION_CASES:
        yield f"kernel {describe_attention(*case)}", compare, *case


def compare(machine: Machine, dtype: torch.dtype, settings: AttentionSettings) -> Result:
    arguments = small_attention_arguments(dtype, settings)
    kernel = find_kernel("coded_attention", machine.device, dtype, 1, None, "triton")
    expected = OPERATIONS["coded_attention"].reference(*arguments)
    actual = kernel(*to_device(arguments, machine.device))
    return {"error": require_close(actual, expected, tolerance(dtype))}
