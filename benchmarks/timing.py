"""Timing on a noisy machine: rivals take turns, and each keeps its best turn."""

import gc
import importlib.metadata
import platform
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from hf_quant.host.heap import release_freed_memory
from hf_quant_kernels.native import bindings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TURN_SECONDS = 0.05


def race(rivals: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """Seconds for one call of each rival."""
    best = dict.fromkeys(rivals, float("inf"))
    for _ in range(turns):
        fastest = min(best.values())
        for name, call in rivals.items():
            if float("inf") > best[name] > max(2 * fastest, 0.5):
                continue  # long, and far behind: another turn would change no conclusion
            calls, start = 0, time.perf_counter()
            with torch.no_grad():
                while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
                    call()
                    calls += 1
            best[name] = min(best[name], elapsed / calls)
    return best


class Cost:
    """The time that a `with` block takes and, on Linux, its peak of anonymous memory."""

    def __enter__(self) -> "Cost":
        gc.collect()
        release_freed_memory()
        self._samples, self._done = [_anonymous_mib()], threading.Event()
        threading.Thread(target=self._sample, daemon=True).start()
        self._start = time.perf_counter()
        return self

    def _sample(self) -> None:
        while not self._done.wait(0.01):
            self._samples.append(_anonymous_mib())

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start
        self._done.set()
        self.peak_mib = max(self._samples) - self._samples[0]


def _anonymous_mib() -> float:
    status = Path("/proc/self/status")
    found = re.search(r"RssAnon:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) / 1024 if found else 0


def machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    library = bindings.load()
    if isinstance(library, str):
        raise SystemExit(f"The native backend cannot run: {library}.")
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers"))
    processor = found[1] if found else platform.processor()
    return f"{processor}, {torch.get_num_threads()} threads, {library.isa}; {', '.join(versions)}"


def print_table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, with three significant digits."""

    def cell(value: object) -> str:
        if not isinstance(value, float):
            return "" if value is None else str(value)
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"

    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(cell, row))} |", flush=True)
