"""Check and time hf_quant on a GPU. It works offline from a bare checkout, with random weights.

    python benchmarks/gpu/run.py [--out FILE] [--only REGEX] [--layers N] [--minutes 9]
    python benchmarks/gpu/run.py --tiny      # no GPU: the same steps in Triton's interpreter

The checks are those of tests/gpu. The JSON file is rewritten after each step. The exit status is 1
if a step failed or time ran out.
"""

import argparse
import importlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# The steps already fill the cores, so Inductor needs no processes of its own.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import checkout  # noqa: F401
import torch

# Triton reads this once, when it is first imported.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

from generation import generation_steps
from order import in_order
from timings import timing_steps
from workers import run_steps

from gpu.cache_checks import cache_steps
from gpu.group_checks import group_steps
from gpu.kernel_checks import kernel_steps
from gpu.method_checks import method_steps
from gpu.model_checks import model_steps
from gpu.steps import Machine

GIB_FOR_A_WORKER = 5
LIBRARIES = ("torch", "triton", "transformers")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("out/gpu.json"))
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, and no timings")
    parser.add_argument("--only", default="", help="a regular expression for the steps' names")
    parser.add_argument("--minutes", type=float, default=9, help="stop after this long")
    parser.add_argument("--layers", type=int, default=0, help="of the timed models; 0 for all")
    parser.add_argument("--workers", type=int, help="by default, as cores and GPU memory allow")
    options = parser.parse_args()
    if not torch.cuda.is_available() and not options.tiny:
        parser.error("there is no GPU here; --tiny runs in Triton's interpreter")
    return options


def usual_workers() -> int:
    if not torch.cuda.is_available():
        return 1
    memory = torch.cuda.get_device_properties(0).total_memory >> 30
    return max(1, min(os.cpu_count() or 1, memory // GIB_FOR_A_WORKER))


def main() -> int:
    options, on_gpu = parse_options(), torch.cuda.is_available()
    machine = Machine(torch.device("cuda:0" if on_gpu else "cpu"), options.tiny)
    steps = [
        *generation_steps(machine, options.layers),
        *model_steps(machine),
        *kernel_steps(machine),
        *group_steps(machine),
        *cache_steps(machine),
        *method_steps(machine),
        *timing_steps(machine),
    ]
    steps = in_order(step for step in steps if re.search(options.only, step[0]))
    results: dict[str, Any] = {}
    report = {
        "device": torch.cuda.get_device_name() if on_gpu else "interpreter",
        "versions": {name: importlib.import_module(name).__version__ for name in LIBRARIES},
        "steps": results,
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    workers = options.workers or usual_workers()
    for name, result in run_steps(steps, machine, workers, 60 * options.minutes):
        results[name] = result
        print(name, *(f"{key}={value}" for key, value in result.items()), flush=True)
        options.out.write_text(json.dumps(report, indent=1))
    statuses = [result["status"] for result in results.values()]
    print(", ".join(f"{statuses.count(each)} {each}" for each in sorted(set(statuses))))
    return int(not statuses or bool(set(statuses) - {"passed", "skipped"}))


if __name__ == "__main__":
    sys.exit(main())
