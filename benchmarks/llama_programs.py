"""llama.cpp as a rival. The user builds it and converts the models; see docs/performance.md."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch
from workloads import Speed, Workload

PROGRAM = "llama-batched-bench"


def gguf_of(name: str, folder: Path) -> Path:
    return folder / f"{Path(name).name}-Q4_0.gguf"


class LlamaCpp(NamedTuple):
    programs: Path
    gguf: Path

    def mebibytes(self) -> float:
        """Of the file's tensors, without its tokenizer."""
        from gguf import GGUFReader

        return sum(int(each.n_bytes) for each in GGUFReader(self.gguf).tensors) / 2**20

    def run(self, workload: Workload) -> Speed:
        """Use llama.cpp's default settings, on as many threads as PyTorch has."""
        batch, prompt_tokens, new_tokens = workload
        options = {
            "--model": self.gguf,
            "--threads": torch.get_num_threads(),
            "--ctx-size": batch * (prompt_tokens + new_tokens),
            "-npl": batch,
            "-npp": prompt_tokens,
            "-ntg": new_tokens,
            "--output-format": "jsonl",
        }
        command = [str(self.programs / PROGRAM)]
        command += [str(word) for pair in options.items() for word in pair]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not lines:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
        result = json.loads(lines[-1])
        return Speed(decode=result["speed_tg"], prefill=result["speed_pp"])
