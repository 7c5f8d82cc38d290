"""Runs steps in several processes, which share the GPU and Triton's cache of compiled kernels.

Most of a step's time goes into compiling, so steps run side by side. While a step times
something, the other processes are paused. A CUDA error spoils its process for good, so a worker
that has met one is replaced.
"""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from gpu.steps import Machine, Result, Skip, Step

WANTS_TURN = "wants its turn"
SETTLING_SECONDS = 0.05  # for the GPU to finish what the paused processes have queued
LONGEST_TURN = 60  # seconds; a step could be waiting for a lock that a paused process holds


def run_steps(
    steps: list[Step], machine: Machine, workers: int, seconds: float
) -> Iterator[tuple[str, Result]]:
    """Yield each step's name and result as it ends. Stop all that is unfinished after `seconds`."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    pending = deque(steps)
    processes: dict[Connection, Any] = {}
    idle: list[Connection] = []
    running: dict[Connection, str] = {}
    try:
        while (pending or running) and time.monotonic() < deadline:
            while pending and len(running) < workers:
                if not idle:
                    ours, theirs = context.Pipe()
                    processes[ours] = context.Process(target=_serve, args=(theirs, machine))
                    processes[ours].start()
                    theirs.close()
                    idle.append(ours)
                worker, step = idle.pop(), pending.popleft()
                worker.send(step)
                running[worker] = step[0]
            for worker in wait(list(running), deadline - time.monotonic()):
                message = _receive(worker)
                if message == WANTS_TURN:
                    with _paused([processes[each] for each in running if each is not worker]):
                        worker.send(None)
                        if not worker.poll(min(LONGEST_TURN, deadline - time.monotonic())):
                            processes[worker].kill()
                            message = {"status": "out of time"}, False
                        else:
                            message = _receive(worker)
                result, is_usable = message
                if is_usable:
                    idle.append(worker)
                yield running.pop(worker), result
    finally:
        for process in processes.values():
            process.kill()
    for name in (*running.values(), *(step[0] for step in pending)):
        yield name, {"status": "out of time"}


def _receive(worker: Connection) -> Any:
    try:
        return worker.recv()
    except (EOFError, ConnectionError):
        return {"status": "failed", "reason": "its process died"}, False


@contextlib.contextmanager
def _paused(processes: list[Any]) -> Iterator[None]:
    alive = [process.pid for process in processes if process.is_alive()]
    for pid in alive:
        os.kill(pid, signal.SIGSTOP)
    try:
        time.sleep(SETTLING_SECONDS)
        yield
    finally:
        for pid in alive:
            os.kill(pid, signal.SIGCONT)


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
