"""Settle on a GPU what cannot be proven without one. Offline, with random weights.

    python benchmarks/gpu/run.py [--out FILE] [--only TEXT] [--minutes 9]
    python benchmarks/gpu/run.py --tiny      # no GPU: the same steps in Triton's interpreter

The JSON file is rewritten after each step. Exits with 1 if a step failed or time ran out.
"""

import argparse
import functools
import importlib.metadata
import json
import os
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"

import torch

# Before anything imports Triton, which reads this once.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

from group_checks import group_steps
from kernel_checks import kernel_steps
from model_checks import model_steps
from steps import Machine, Skip, Step
from timings import timing_steps


def attempt(step: Step) -> dict[str, Any]:
    try:
        torch.manual_seed(0)
        return {"status": "passed", **step()}
    except Skip as reason:
        return {"status": "skipped", "reason": str(reason)}
    except Exception:  # one failure must not cost the other answers
        return {"status": "failed", "reason": traceback.format_exc()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("out/gpu.json"))
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, and no timings")
    parser.add_argument("--only", default="", help="a regular expression for the steps' names")
    parser.add_argument("--minutes", type=float, default=9, help="start no step after this long")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu and not options.tiny:
        parser.error("there is no GPU here; --tiny runs in Triton's interpreter")
    machine = Machine(torch.device("cuda:0" if on_gpu else "cpu"), options.tiny)
    results: dict[str, Any] = {}
    report = {
        "device": torch.cuda.get_device_name() if on_gpu else "interpreter",
        "versions": {
            name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")
        },
        "steps": results,
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * options.minutes
    for steps in (kernel_steps, group_steps, model_steps, timing_steps):
        for name, function, *arguments in steps(machine):
            if not re.search(options.only, name):
                continue
            start = time.monotonic()
            if start < deadline:
                result = attempt(functools.partial(function, machine, *arguments))
            else:
                result = {"status": "out of time"}
            results[name] = {**result, "seconds": round(time.monotonic() - start, 1)}
            print(name, *(f"{key}={value}" for key, value in results[name].items()), flush=True)
            options.out.write_text(json.dumps(report, indent=1))
    statuses = [result["status"] for result in results.values()]
    print(", ".join(f"{statuses.count(each)} {each}" for each in sorted(set(statuses))))
    return int(not statuses or bool(set(statuses) - {"passed", "skipped"}))


if __name__ == "__main__":
    sys.exit(main())
