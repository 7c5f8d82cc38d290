"""Runs steps in several processes, which share the GPU and Triton's cache of compiled kernels.

Most of a step's time goes into compiling, so steps run side by side. A step that wants to time
something waits until no other is running. A CUDA error spoils its process for good, so a worker
that has met one is replaced.
"""

import multiprocessing
import time
import traceback
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait

import torch

from gpu.steps import Machine, Result, Skip, Step

WANTS_TURN = "wants its turn"


def run_steps(
    steps: list[Step], machine: Machine, workers: int, seconds: float
) -> Iterator[tuple[str, Result]]:
    """Yield each step's name and result as it ends. Stop all that is unfinished after `seconds`."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    pending, processes = deque(steps), []
    idle: list[Connection] = []
    running: dict[Connection, str] = {}
    waiting: dict[Connection, str] = {}
    is_timing = False
    try:
        while pending or running or waiting:
            is_timing = is_timing and bool(running or waiting)
            while pending and not is_timing and len(running) + len(waiting) < workers:
                if not idle:
                    ours, theirs = context.Pipe()
                    processes.append(context.Process(target=_serve, args=(theirs, machine)))
                    processes[-1].start()
                    theirs.close()
                    idle.append(ours)
                worker, step = idle.pop(), pending.popleft()
                worker.send(step)
                running[worker] = step[0]
            if not running:
                worker, is_timing = next(iter(waiting)), True
                running[worker] = waiting.pop(worker)
                worker.send(None)
            if time.monotonic() > deadline:
                break
            for worker in wait(list(running), deadline - time.monotonic()):
                name = running.pop(worker)
                try:
                    message = worker.recv()
                except (EOFError, ConnectionError):
                    message = {"status": "failed", "reason": "its process died"}, False
                if message == WANTS_TURN:
                    waiting[worker] = name
                    continue
                result, is_usable = message
                if is_usable:
                    idle.append(worker)
                yield name, result
    finally:
        for process in processes:
            process.kill()
    for name in (*running.values(), *waiting.values(), *(step[0] for step in pending)):
        yield name, {"status": "out of time"}


def _serve(parent: Connection, machine: Machine) -> None:
    def wait_for_turn() -> None:
        if machine.device.type == "cuda":
            torch.cuda.synchronize()
        parent.send(WANTS_TURN)
        parent.recv()

    torch.set_num_threads(1)
    is_usable = True
    while is_usable:
        _, function, *arguments = parent.recv()
        start = time.monotonic()
        try:
            torch.manual_seed(0)
            outcome = function(machine._replace(wait_for_turn=wait_for_turn), *arguments)
            result = {"status": "passed", **outcome}
        except Skip as reason:
            result = {"status": "skipped", "reason": str(reason)}
        except Exception:
            result = {"status": "failed", "reason": traceback.format_exc()}
        is_usable = _release_gpu(machine)
        parent.send(({**result, "seconds": round(time.monotonic() - start, 1)}, is_usable))


def _release_gpu(machine: Machine) -> bool:
    """Give back the memory that the step held, and say whether CUDA still works."""
    if machine.device.type == "cuda":
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError:
            return False
    return True
