"""`hf-quant convert`."""

from argparse import Namespace

from hf_quant import convert


def run(arguments: Namespace) -> None:
    place = {"revision": arguments.revision, "subfolder": arguments.subfolder}
    convert(arguments.source, arguments.out, **place)
    print(f"Saved in {arguments.out}.")
