"""`export`: a quantized model as a checkpoint that loads without hf_quant."""

import os
import warnings

from transformers import PreTrainedModel

from hf_quant_kernels.checks import require_choice

from ..checkpoint.files import Location
from ..checkpoint.folder import new_folder
from ..checkpoint.model_ref import ModelRef
from ..checkpoint.shards import write_tensors
from .contents import Contents, LoadedContents, SavedContents
from .writers.base import Writer
from .writers.compressed_tensors import CompressedWriter
from .writers.floats import FloatWriter

WRITERS: dict[str, type[Writer]] = {"compressed-tensors": CompressedWriter, "float": FloatWriter}


def export(
    model: PreTrainedModel | Location,
    out: Location,
    to: str = "compressed-tensors",
    *,
    revision: str | None = None,
    subfolder: str | None = None,
) -> None:
    """Write a quantized model as a checkpoint that loads without hf_quant.

    Args:
        model: A quantized model, which is not changed, or the folder or Hub id of one. Those are
            read a weight at a time, and their tokenizer and other files are copied along.
        out: A folder that is absent or empty. It is written whole or not at all.
        to: "compressed-tensors" keeps every code and scale, or raises `ValueError` with the way to
            make a model that can be kept. A warning names each loader that will reject the result.
            "float" writes the decoded weights of any model.
        revision: A branch, tag or commit of a model on the Hub.
        subfolder: The folder within a saved `model` that holds it.
    """
    require_choice("to", to, tuple(WRITERS))
    with new_folder(out) as folder:
        contents = _contents(model, revision, subfolder)
        writer = WRITERS[to](contents)
        # The small files go first, so that no fault of theirs can waste the long work.
        contents.write_rest(folder, writer.config_changes())
        write_tensors(folder, writer.tensors())
    if caveats := writer.caveats():
        warnings.warn("\n- ".join(["hf_quant: the export is exact, but:", *caveats]), stacklevel=2)


def _contents(
    model: PreTrainedModel | Location, revision: str | None, subfolder: str | None
) -> Contents:
    if isinstance(model, str | os.PathLike):
        return SavedContents(ModelRef(model, revision, subfolder))
    if revision or subfolder:
        raise ValueError("revision and subfolder are for a saved model, and this one is loaded.")
    return LoadedContents(model)
