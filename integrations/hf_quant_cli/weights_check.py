"""Finding out, without a load, whether a model's weights files would load."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_quant import host
from hf_quant.checkpoint.checks import CheckpointFiles, check_float_shapes, missing_weights
from hf_quant.checkpoint.files import INDEX, WEIGHTS, read_json_object
from hf_quant.checkpoint.reader import CheckpointReader, HubFile, fetch_headers, weight_files
from hf_quant.config.manifest import CheckpointError
from hf_quant.loading.prequantized import PrequantizedLoad
from hf_quant.plan import Plan

from .named_model import NamedModel

PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def check_weights(model: NamedModel, download: bool) -> Plan:
    """Raise unless the files hold every weight of the model, in its shape and format.

    Returns the plan of a meta model, which lists the weights that are stored packed. Without
    `download`, only the headers are fetched from the Hub.
    """
    names = _safetensors_names(model)
    files: Sequence[Path | HubFile] = (
        model.ref.fetch(names) if download else fetch_headers(model.ref, names)
    )
    meta_model = model.meta_model()
    if model.quantization:
        return _check_quantized(model, meta_model, files)
    if files:
        reader = CheckpointReader(files)
        held = check_float_shapes(meta_model, host.own_conversions(meta_model), reader, reader)
        model.report_missing(missing_weights(meta_model, held))
    elif not download:
        warnings.warn(f"{model.name} has pickled weights, which are not checked.", stacklevel=1)
    return Plan.empty(meta_model)


def _safetensors_names(model: NamedModel) -> list[str]:
    """The files that `from_pretrained` would read, or none if it would read pickles."""
    ref, chosen = model.ref, getattr(model.config, "transformers_weights", None)
    candidates = [chosen] if chosen else [WEIGHTS, INDEX]
    names = weight_files(ref, candidates)
    if not names and (chosen or not any(map(ref.has, PICKLED_WEIGHTS))):
        raise ref.lacks(" or ".join(candidates))
    index = ref.find(candidates[-1]) if names and names[0] not in candidates else None
    if index and not isinstance(read_json_object(index).get("metadata"), dict):
        raise CheckpointError(f"{index} has no metadata, which Transformers needs.")
    return names if CheckpointFiles.can_read(names) else []


def _check_quantized(model: NamedModel, meta_model: Any, files: Any) -> Plan:
    assert model.quantization is not None
    # Planning a load checks the packed weights. It leaves the float ones for later, so they are
    # checked here.
    own = host.own_conversions(meta_model)
    load = PrequantizedLoad(meta_model, model.quantization, None, files or None, own)
    if files:
        reader = CheckpointFiles(files)
        keys = reader.float_names(model.quantization.manifest or {})
        held = check_float_shapes(meta_model, load.conversions, reader, keys)
        missing = missing_weights(meta_model, held | set(load.plan.layouts))
        load.require_placed(set(missing))
        # A load lets only another class than the one that saved the model add weights.
        if missing and type(meta_model).__name__ in (model.config.architectures or ()):
            raise CheckpointError(f"The checkpoint lacks {missing[0]}.")
        model.report_missing(missing)
    return load.plan
