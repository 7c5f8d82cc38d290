"""Memory and time while loading as int4, on Linux. Each load runs in a new process.

Peaks are of anonymous memory. The source file's pages are mapped, not copied, and the kernel drops
them when it needs the room.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from timing import GRANITE, SMOL, Cost, machine, print_table

import hf_quant

MIB = 2**20


def measure_here(name: str) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(name)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # ends the imports
    with Cost() as cost:
        model = model_class.from_pretrained(
            name, quantization_config=hf_quant.HfQuantConfig(), dtype=torch.bfloat16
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
        "int4 MiB": model.get_memory_footprint() / MIB,
        "Peak over imports, MiB": cost.peak_mib,
        "Source still mapped": "yes" if mapped else "no",
        "Seconds": cost.seconds,
    }


def measure(name: str, cgroup: Path | None = None) -> dict[str, Any]:
    command = [sys.executable, __file__, "--child", name]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cgroup", type=Path, help="load Granite alone, in this cgroup with a memory limit"
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.child:
        print(json.dumps(measure_here(arguments.child)))
        return
    print(machine())
    if arguments.cgroup:
        results = {"Granite, under the limit": measure(GRANITE, arguments.cgroup)}
    else:
        results = {Path(name).name: measure(name) for name in (GRANITE, SMOL)}
        for layers, experts in ((4, 8), (40, 8), (4, 80)):
            with tempfile.TemporaryDirectory() as folder:
                source = random_moe(Path(folder), layers, experts)
                results[f"Random MoE, {layers} layers of {experts} experts"] = measure(source)
    header = ["Model", *next(iter(results.values()))]
    print_table(
        "Loading as int4", header, [[name, *each.values()] for name, each in results.items()]
    )


if __name__ == "__main__":
    main()
