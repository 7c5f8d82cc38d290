"""One module for each command of `hf-quant`, with its `run(arguments)`.

Importing this package imports torch and Transformers. The flags are in `arguments.py`, which does
not.
"""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterator

from transformers.utils import logging

from . import convert, doctor, eval, export, generate, inspect, quantize

COMMANDS = {
    "convert": convert.run,
    "doctor": doctor.run,
    "eval": eval.run,
    "export": export.run,
    "generate": generate.run,
    "inspect": inspect.run,
    "quantize": quantize.run,
}


def run(arguments: Namespace) -> None:
    with _progress_bars_only_on_a_terminal():
        COMMANDS[arguments.command](arguments)


@contextlib.contextmanager
def _progress_bars_only_on_a_terminal() -> Iterator[None]:
    """In a log file, the bars would bury an error."""
    with contextlib.ExitStack() as stack:
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield
