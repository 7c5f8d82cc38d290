"""The commands under benchmarks/gpu. Each needs a process of its own: Triton either compiles
or interprets."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import torch

FOLDER = Path(__file__).parents[3] / "benchmarks" / "gpu"
SPREAD = [
    r"sm_90 linear (int4 g128 .* rows=(1|16)|fp6_e2m3 g128 .* rows=1)$",
    r"sm_90 linear int4 g32 asym col compact-scales bfloat16 4096x4096 rows=(1|8)$",
    r"sm_90 (quant_gmm|mx_)",
    r"sm_80 experts_block int4 g64 .* rows=128$",
    r"sm_80 linear int4 g32 asym col compact-scales bfloat16 rows=32$",
    r"sm_80 (search int4|round_columns)",
    r"sm_75 quant_gmm",
    r"sm_86 linear int8 row sym col bfloat16 rows=64$",
    r"sm_89 (embedding|input_gradient) int4 g32 .* bfloat16 rows=16$",
    r"sm_100 (quant_gmm|linear nvfp4 g16 bfloat16 14336x4096 rows=8)",
    r"sm_120 (fit_grids|linear int4 g64 .* 14336x4096 rows=8)",
    r"gfx942 linear mxfp4 .* rows=32$",
    r"(sm_80 group_quantize|sm_90 group_dequantize|gfx942 group_reduce) int4 balanced",
    r"sm_80 coded_attention int4 bfloat16 size=64",
    r"sm_80 layers Llama-3-8B .* quantized",
]


def command(name, *arguments):
    done = subprocess.run(
        [sys.executable, FOLDER / name, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def launched_kernels():
    """The device functions that a launch can start, which are those with options for the JIT."""
    device = FOLDER.parents[1] / "kernels" / "hf_quant_kernels" / "triton" / "device"
    source = "".join(path.read_text() for path in device.glob("*.py"))
    return set(re.findall(r"@triton\.jit\(.*?\ndef (\w+)", source, re.DOTALL))


def test_machine_code_for_every_architecture(tmp_path):
    command("compile_checks.py", "--only", "|".join(SPREAD), "--json", tmp_path / "out.json")
    kernels = json.loads((tmp_path / "out.json").read_text())["kernels"]
    assert len({each["target"] for each in kernels}) == 8
    assert {each["kernel"] for each in kernels} >= launched_kernels()
    assert not any(each["problems"] for each in kernels)
    # A decoded weight cannot cost less than this, so a lower count means a misread loop.
    assert all(
        each["per_weight"] > 2
        for each in kernels
        if each["kernel"].endswith(("row", "rows")) and each["per_weight"] is not None
    )


def test_32_bit_offsets_are_noticed():
    spec = importlib.util.spec_from_file_location("offsets", FOLDER / "offsets.py")
    offsets = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(offsets)
    ir = """
        %sizes = tt.splat %columns : i32 -> tensor<8xi32>
        %start = arith.muli %row, %sizes : tensor<8xi32>
        %wide = arith.extsi %start : tensor<8xi32> to tensor<8xi64>
        %where = tt.addptr %x, %wide : tensor<8x!tt.ptr<f32>>, tensor<8xi64>
    """
    assert len(offsets.narrow_products(ir)) == 1
    assert not offsets.narrow_products(
        ir.replace("%sizes : tensor<8xi32>", "%sizes : tensor<8xi64>")
    )


def test_the_gpu_command_in_its_tiny_mode(tmp_path):
    command("run.py", "--tiny", "--out", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["device"] == "interpreter") != torch.cuda.is_available()
    passed = [name for name, step in report["steps"].items() if step["status"] == "passed"]
    assert {name.split()[0] for name in passed} >= {"kernel", "model", "time", "generate"}
    timings = [step for step in report["steps"].values() if "microseconds" in step]
    assert timings and not any(step["microseconds"] for step in timings)
