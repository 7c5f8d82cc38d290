"""The way into `hf-quant` and `optimum-cli hf-quant`.

This package lives outside hf_quant, because importing hf_quant imports torch and Transformers,
which takes seconds. Help and argument errors need only the standard library.
"""

import argparse
from collections.abc import Sequence

from .arguments import SUMMARY, add_commands
from .running import run

__all__ = ["SUMMARY", "add_commands", "main", "run"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("hf-quant", allow_abbrev=False)
    add_commands(parser)
    return run(parser.parse_args(argv))
