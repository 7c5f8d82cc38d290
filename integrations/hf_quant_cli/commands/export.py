"""`hf-quant export`."""

from argparse import Namespace

from hf_quant import export


def run(arguments: Namespace) -> None:
    place = {"revision": arguments.revision, "subfolder": arguments.subfolder}
    export(arguments.model, arguments.out, to=arguments.to, **place)
    print(f"Saved in {arguments.out}.")
