"""Putting a finished checkpoint in place of the one that a folder holds."""

import contextlib
import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import host
from .files import CONFIG


def replace_checkpoint(staging: Path, target: Path) -> list[str]:
    """Move the files of `staging` into `target`, and remove the weights that they supersede.

    Both folders are on one disk, so only renames are needed. If one fails, those before it are
    undone. Other files in `target` stay. Returns the new files' names.
    """
    files = (path.relative_to(staging) for path in staging.rglob("*") if path.is_file())
    # The old config leaves first and the new one comes last. A process that is killed in between
    # thus leaves a folder that cannot be loaded, and never one that mixes two models.
    new = sorted((path.as_posix() for path in files), key=lambda name: (name == CONFIG, name))
    old = [name for name in reversed(new) if os.path.lexists(target / name)]
    old += host.superseded_files(os.listdir(target), new)
    for name in old:
        if (target / name).is_dir():
            raise IsADirectoryError(f"Cannot save to {target}: {name} is a folder there.")
    for name in new if old else ():
        flush(staging / name)
    aside = target / f".hf-quant-previous-{uuid.uuid4().hex[:8]}"
    moves = [(target / name, aside / name) for name in old]
    moves += [(staging / name, target / name) for name in new]
    with _ctrl_c_postponed():
        started: list[tuple[Path, Path]] = []
        try:
            for source, destination in moves:
                destination.parent.mkdir(parents=True, exist_ok=True)
                started.append((source, destination))
                os.replace(source, destination)
        except BaseException:
            _undo(started, aside)
            raise
        shutil.rmtree(aside, ignore_errors=True)
    return new


def _undo(moves: list[tuple[Path, Path]], aside: Path) -> None:
    try:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                os.replace(destination, source)
    except OSError as error:
        raise OSError(
            f"The save failed, and so did putting the earlier files back. They are in {aside}."
        ) from error
    shutil.rmtree(aside, ignore_errors=True)


def flush(path: Path) -> None:
    """Write a file through to the disk. Some file systems report a full disk only then."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def _ctrl_c_postponed() -> Iterator[None]:
    """Deliver Ctrl-C after the block. Python delivers it only to the main thread."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)
