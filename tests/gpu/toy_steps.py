"""Steps for `test_workers.py`, in a module that a worker process can import."""

import os
import time
from pathlib import Path


def waits(machine, folder):
    """Announces its process, and runs until the timed step has ended."""
    (folder / "draft").write_text(str(os.getpid()))
    (folder / "draft").rename(folder / "pid")
    _wait_for(folder / "timed")
    return {}


def timed(machine, folder):
    _wait_for(folder / "pid")
    machine.wait_for_turn()
    status = Path("/proc", (folder / "pid").read_text(), "status")
    for _ in range(1000):  # a busy machine may be slow to deliver the signal
        if is_paused := "(stopped)" in status.read_text():
            break
        time.sleep(0.01)
    (folder / "timed").touch()
    return {"other_is_paused": is_paused}


def _wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def raises(machine):
    raise AssertionError("a wrong result")


def dies(machine):
    os._exit(1)
