"""Running a parsed command, so that whatever stops it gives one line and a status."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NoReturn

from .terminal import PASSAGE_LIMIT, filtered_output, say, shorten

STOPS = ("SIGINT", "SIGTERM", "SIGHUP")


class Stopped(KeyboardInterrupt):
    """A signal, raised where the command is, so that it removes its unfinished files."""


def run(arguments: Namespace) -> int:
    try:
        with _signals_raise(), filtered_output():
            # This import takes seconds, which help and argument errors should not wait for.
            from . import commands

            commands.run(arguments)
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if arguments.traceback:
            print(shorten(traceback.format_exc(), PASSAGE_LIMIT), end="", file=sys.stderr)
        if isinstance(error, KeyboardInterrupt):
            say("interrupted")
            return 128 + (error.args[0] if isinstance(error, Stopped) else signal.SIGINT)
        say(f"error: {_describe(error)}")
        return 1
    return 0


@contextlib.contextmanager
def _signals_raise() -> Iterator[None]:
    numbers = [getattr(signal, name) for name in STOPS if hasattr(signal, name)]
    # A signal that is being ignored, as under nohup, stays ignored.
    numbers = [
        number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]
    if threading.current_thread() is not threading.main_thread():
        numbers = []

    def stop(number: int, _: Any) -> NoReturn:
        raise Stopped(number)

    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    # Other errors' messages, such as a KeyError's, mean little without their type.
    is_ours = type(error).__module__.startswith("hf_quant")
    if str(error) and (
        is_ours or isinstance(error, OSError | ValueError | TypeError | ImportError)
    ):
        return str(error)
    return f"{type(error).__name__}: {error} (--traceback shows where)"
