"""Keeping text that came from a file or a model from controlling or flooding the terminal.

Such text can reach the user in a result, an error, a warning or another library's log. So each way
out is filtered here while a command runs, and no message needs to be careful by itself.
"""

import contextlib
import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

LINE_LIMIT, PASSAGE_LIMIT = 1000, 20_000
# Control characters other than tab and newline, those that reverse the direction of text, and
# halves of surrogate pairs, which no encoding can write.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Transformers colours some of its logs. Escaped, those codes would only be clutter.
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def escape(text: str) -> str:
    """`text`, with each unsafe character spelt as Python spells it."""
    return UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def shorten(text: str, limit: int = LINE_LIMIT) -> str:
    """`text`, escaped and without its middle if it is long. A message's advice is at its end."""
    text, half = escape(text), limit // 2
    if len(text) <= limit:
        return text
    return f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"


def say(message: str) -> None:
    """Print one line on standard error."""
    print("hf-quant:", shorten(" ".join(message.split())), file=sys.stderr)


@contextlib.contextmanager
def filtered_output() -> Iterator[None]:
    """Escape standard output, and escape and shorten warnings and logs."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the terminal lacks.
    escaping: Any = _EscapingStream(sys.stdout)
    with contextlib.redirect_stdout(escaping), _filtered_logs(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        yield


class _EscapingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(escape(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _filtered_logs() -> Iterator[None]:
    make_record = logging.getLogRecordFactory()

    def make_filtered_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        message = record.getMessage
        vars(record)["getMessage"] = lambda: shorten(COLOUR.sub("", message()), PASSAGE_LIMIT)
        return record

    logging.setLogRecordFactory(make_filtered_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"warning: {str(message).removeprefix('hf_quant: ')}")
