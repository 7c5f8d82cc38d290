"""`hf-quant convert`."""

from argparse import Namespace

from .. import convert


def run(arguments: Namespace) -> None:
    convert(arguments.source, arguments.out)
    print(f"Saved in {arguments.out}.")
