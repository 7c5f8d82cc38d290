"""Memory and time while quantizing or importing, on Linux. Each load runs in a new process.

Peaks are of anonymous memory. The source file's pages are mapped, not copied, and the kernel drops
them when it needs the room.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from timing import GRANITE, SMOL, Cost, machine, print_table

import hf_quant

MIB = 2**20


def measure_here(name: str, requantize: bool) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(name)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # ends the imports
    with Cost() as cost:
        settings = hf_quant.HfQuantConfig(requantize=requantize)
        model = model_class.from_pretrained(
            name, quantization_config=settings, dtype=torch.bfloat16
        )
    source = transformers.utils.cached_file(name, "model.safetensors")
    assert source
    mapped = str(Path(source).resolve()) in Path("/proc/self/maps").read_text()
    model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, do_sample=False)
    float_size = (
        2 * sum(each.weights for each in hf_quant.report(model).entries if each.nbytes) / MIB
    )
    return {
        "bf16 MiB": float_size,
        "Result, MiB": model.get_memory_footprint() / MIB,
        "Peak over imports, MiB": cost.peak_mib,
        "Source still mapped": "yes" if mapped else "no",
        "Seconds": cost.seconds,
    }


def measure(name: str, cgroup: Path | None = None, requantize: bool = False) -> dict[str, Any]:
    command = [sys.executable, __file__, "--child", name, *["--requantize"] * requantize]
    if cgroup:
        command = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(cgroup), *command]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def random_moe(folder: Path, layers: int, experts: int) -> str:
    config = transformers.MixtralConfig(
        vocab_size=1000,
        hidden_size=512,
        intermediate_size=1024,
        num_attention_heads=8,
        num_hidden_layers=layers,
        num_local_experts=experts,
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder
    )
    return str(folder)


def rewrite_as_fp8(folder: Path) -> None:
    """Store a random MoE's layers as DeepSeek and Qwen publish theirs, in blocks of 128 x 128."""
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if re.search(r"(_proj|\.w\d)\.weight$", key)]:
        blocks = tensors[key].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[key] = (blocks / scales).to(torch.float8_e4m3fn).view(tensors[key].shape)
        tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    (folder / "model.safetensors").unlink()  # The tensors that are left still map this file.
    save_file(tensors, folder / "model.safetensors")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cgroup", type=Path, help="load Granite alone, in this cgroup with a memory limit"
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--requantize", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.child:
        print(json.dumps(measure_here(arguments.child, arguments.requantize)))
        return
    print(machine())
    if arguments.cgroup:
        results = {"Granite, under the limit": measure(GRANITE, arguments.cgroup)}
    else:
        results = {Path(name).name: measure(name) for name in (GRANITE, SMOL)}
        for layers, experts in ((4, 8), (40, 8), (4, 80)):
            with tempfile.TemporaryDirectory() as folder:
                source = random_moe(Path(folder), layers, experts)
                label = f"Random MoE, {layers} layers of {experts} experts"
                results[label] = measure(source)
                rewrite_as_fp8(Path(folder))
                results[f"{label}, FP8 kept"] = measure(source)
                results[f"{label}, FP8 to int4"] = measure(source, requantize=True)
    header = ["Model", *next(iter(results.values()))]
    print_table("Loading", header, [[name, *each.values()] for name, each in results.items()])


if __name__ == "__main__":
    main()
