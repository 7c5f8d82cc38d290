"""`hf-quant convert`."""

from argparse import Namespace

from hf_quant import convert

from ..settings import read_config
from . import quantize


def run(arguments: Namespace) -> None:
    chooses_class = arguments.model_class or arguments.trust_remote_code
    if arguments.dry_run or "requantize" in arguments or chooses_class:
        # That command loads the model, and keeps it on disk while it does so.
        quantize.run(Namespace(**vars(arguments), **_as_for_quantize(arguments)))
        return
    place = {"revision": arguments.revision, "subfolder": arguments.subfolder}
    convert(arguments.source, arguments.out, read_config(arguments), **place)
    print(f"Saved in {arguments.out}.")


def _as_for_quantize(arguments: Namespace) -> dict[str, object]:
    return {"model": arguments.source, "device": "auto", "push_to_hub": None, "private": False}
