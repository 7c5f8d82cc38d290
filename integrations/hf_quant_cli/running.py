"""Running a parsed command, so that whatever stops it gives one line and a status."""

import contextlib
import importlib
import io
import os
import signal
import sys
import threading
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NoReturn

STOPS = ("SIGINT", "SIGTERM", "SIGHUP")


class Stopped(KeyboardInterrupt):
    """A signal, raised where the command is, so that it removes its unfinished files."""


def run(arguments: Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal lacks
    try:
        with _signals_raise(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            importlib.import_module(f"hf_quant_cli.commands.{arguments.command}").run(arguments)
            sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if arguments.traceback:
            traceback.print_exc()
        if isinstance(error, KeyboardInterrupt):
            _say("interrupted")
            return 128 + (error.args[0] if isinstance(error, Stopped) else signal.SIGINT)
        _say(f"error: {_describe(error)}")
        return 1
    return 0


@contextlib.contextmanager
def _signals_raise() -> Iterator[None]:
    numbers = [getattr(signal, name) for name in STOPS if hasattr(signal, name)]
    # One that is ignored, as under nohup, stays so.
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
    is_ours = type(error).__module__.startswith("hf_quant")
    if str(error) and (
        is_ours or isinstance(error, OSError | ValueError | TypeError | ImportError)
    ):
        return str(error)
    return f"{type(error).__name__}: {error} (--traceback shows where)"


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say(f"warning: {str(message).removeprefix('hf_quant: ')}")


def _say(message: str) -> None:
    print("hf-quant:", *message.split(), file=sys.stderr)
