"""The peak of anonymous memory in `hf-quant quantize`, as a model grows. On Linux.

Each run has a new process. Pages of files are not counted, as the kernel drops them at need.
"""

import contextlib
import importlib
import io
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import transformers
from memory import MIB, random_moe
from timing import Cost, machine, print_table

from hf_quant_cli import main as hf_quant_command


def peak_over_imports(source: str, out: str) -> float:
    for module in ("hf_quant_cli.commands.quantize", transformers.MixtralForCausalLM.__module__):
        importlib.import_module(module)
    with Cost() as cost, contextlib.redirect_stdout(io.StringIO()):
        status = hf_quant_command(["quantize", source, out])
    assert status == 0
    return cost.peak_mib


def main() -> None:
    transformers.logging.disable_progress_bar()
    print(machine())
    rows = []
    for layers in (4, 12, 36):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            source, out = Path(folder, "float"), Path(folder, "int4")
            job = process.submit(peak_over_imports, random_moe(source, layers, 8), str(out))
            peak = job.result()
            sizes = [(each / "model.safetensors").stat().st_size / MIB for each in (source, out)]
        rows.append([layers, *sizes, peak])
    header = ["Layers", "bf16 MiB", "int4 MiB", "Peak over imports, MiB"]
    print_table("A random MoE with 8 experts", header, rows)


if __name__ == "__main__":
    main()
