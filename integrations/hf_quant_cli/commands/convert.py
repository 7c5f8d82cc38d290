"""`hf-quant convert`."""

from argparse import Namespace

from hf_quant import convert

from ..settings import read_config
from . import quantize


def run(arguments: Namespace) -> None:
    if arguments.dry_run or "requantize" in arguments:
        # That command loads the model, and keeps it on disk while it does so.
        quantize.run(Namespace(**vars(arguments), **_as_for_quantize(arguments)))
        return
    place = {"revision": arguments.revision, "subfolder": arguments.subfolder}
    convert(arguments.source, arguments.out, read_config(arguments), **place)
    print(f"Saved in {arguments.out}.")


def _as_for_quantize(arguments: Namespace) -> dict[str, object]:
    unset = dict.fromkeys(("push_to_hub", "private", "model_class", "trust_remote_code"), False)
    return {"model": arguments.source, "device": "auto", **unset}
