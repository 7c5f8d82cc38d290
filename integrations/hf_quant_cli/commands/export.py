"""`hf-quant export`."""

from argparse import Namespace

from hf_quant import export


def run(arguments: Namespace) -> None:
    export(arguments.model, arguments.out, to=arguments.to)
    print(f"Saved in {arguments.out}.")
