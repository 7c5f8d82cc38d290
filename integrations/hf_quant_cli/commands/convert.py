"""`hf-quant convert`."""

from argparse import Namespace

from hf_quant import convert


def run(arguments: Namespace) -> None:
    convert(arguments.source, arguments.out)
    print(f"Saved in {arguments.out}.")
