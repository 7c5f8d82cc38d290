"""`optimum-cli hf-quant`. Optimum imports this file for every command, so it must stay light."""

import sys
from argparse import ArgumentParser
from typing import Any

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo

from hf_quant_cli import SUMMARY, add_commands, run


class HfQuantCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(name="hf-quant", help=SUMMARY)

    def __init__(self, subparsers: Any, *args: Any, **kwargs: Any) -> None:
        # With two installs on the path Optimum registers this twice, and all its commands fail.
        if self.COMMAND.name not in getattr(subparsers, "choices", ()):
            super().__init__(subparsers, *args, **kwargs)

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        # Otherwise the name is built from Optimum's usage line, which a release may lengthen.
        parser.prog = "optimum-cli hf-quant"
        add_commands(parser)

    def run(self) -> None:
        sys.exit(run(self.args))


REGISTER_COMMANDS = [HfQuantCommand]
