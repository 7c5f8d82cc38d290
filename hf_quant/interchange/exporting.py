"""`export`: a quantized model as a checkpoint that loads without hf_quant."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator

from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.checks import require_choice
from hf_quant_kernels.ops.decode import dequantize

from ..checkpoint.files import Location
from ..checkpoint.folder import new_folder
from ..checkpoint.shards import write_tensors
from .contents import Contents, LoadedContents, SavedContents
from .source import grouped
from .writers.compressed_tensors import CompressedWriter

TARGETS = ("compressed-tensors", "float")


def export(
    model: PreTrainedModel | Location, out: Location, to: str = "compressed-tensors"
) -> None:
    """Write a quantized model as a checkpoint that loads without hf_quant.

    Args:
        model: A quantized model, which is not changed, or the folder or Hub id of one. Those are
            read a weight at a time, and their tokenizer and other files are copied along.
        out: A folder that is absent or empty. It is written whole or not at all.
        to: "compressed-tensors" keeps every code and scale, or raises `ValueError` with the way to
            make a model that can be kept. "float" writes the decoded weights of any model.
    """
    require_choice("to", to, TARGETS)
    caveat = None
    with new_folder(out) as folder:
        contents = (
            SavedContents(model) if isinstance(model, str | os.PathLike) else LoadedContents(model)
        )
        if to == "float":
            write_tensors(folder, _as_floats(contents, [*contents.floats, *contents.manifest]))
            contents.write_rest(folder, {})
        else:
            writer = CompressedWriter(contents)
            floats = _as_floats(contents, writer.other_floats)
            write_tensors(folder, itertools.chain(writer.tensors(), floats))
            contents.write_rest(folder, {"quantization_config": writer.config()})
            caveat = writer.caveat()
    if caveat:
        warnings.warn(f"hf_quant: {caveat}", stacklevel=2)


def _as_floats(contents: Contents, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """These weights, as the float model's `save_pretrained` would write them."""

    def read(name: str) -> Tensor:
        if name not in contents.manifest:
            return contents.float_tensor(name)
        matrices = dequantize(contents.packed(name), contents.dtype(name), "auto")
        return contents.sites[name].orientation.from_matrices(matrices)

    for group in grouped({name: contents.mapping.usual_name(name) for name in names}).values():
        yield from contents.mapping.save({name: read(name) for name in group}).items()
