"""Finding out, without a load, whether a model's weights files would load."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from hf_quant import host
from hf_quant.checkpoint.checks import CheckpointFiles, check_float_shapes, missing_weights
from hf_quant.checkpoint.files import INDEX, WEIGHTS, read_json_object
from hf_quant.checkpoint.reader import CheckpointReader, HubFile, fetch_headers, weight_files
from hf_quant.config.manifest import CheckpointError
from hf_quant.config.stored import REQUANTIZE
from hf_quant.interchange.expected import expected_manifest
from hf_quant.interchange.foreign_weights import ForeignWeights
from hf_quant.interchange.importing import advising_requantize
from hf_quant.interchange.readers.base import Reader
from hf_quant.loading.prequantized import PrequantizedLoad
from hf_quant.plan import Plan

from .named_model import NamedModel

PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def check_weights(model: NamedModel, download: bool) -> Plan:
    """Raise unless the files hold every weight of the model, in its shape and format.

    Returns the plan of a meta model, which lists the weights that are stored packed. Without
    `download`, only the headers are fetched from the Hub.
    """
    meta_model = model.meta_model()
    if meta_model.can_generate():
        _check_generation_config(model)
    if model.reader:
        return _check_foreign(model, model.reader, meta_model, download)
    names = _safetensors_names(model)
    files: Sequence[Path | HubFile] = (
        model.ref.fetch(names) if download else fetch_headers(model.ref, names)
    )
    if model.quantization:
        return _check_quantized(model, meta_model, files)
    if files:
        reader = CheckpointReader(files)
        held = check_float_shapes(meta_model, host.own_conversions(meta_model), reader, reader)
        model.report_missing(missing_weights(meta_model, held))
    elif not download:
        warnings.warn(f"{model.name} has pickled weights, which are not checked.", stacklevel=1)
    return Plan.empty(meta_model)


def _check_generation_config(model: NamedModel) -> None:
    """Check this file early, since a load reads it only after quantizing all the weights."""
    path = model.ref.find(GENERATION_CONFIG_NAME)
    try:
        if path:
            GenerationConfig.from_pretrained(path.parent)
    except OSError:  # A load ignores a file that is not JSON.
        pass
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} cannot be loaded: {error}") from error


def _safetensors_names(model: NamedModel) -> list[str]:
    """The files that `from_pretrained` would read, or none if it would read pickles."""
    ref, chosen = model.ref, getattr(model.config, "transformers_weights", None)
    if chosen and not str(chosen).endswith((".safetensors", ".safetensors.index.json")):
        raise CheckpointError(f"transformers_weights must name safetensors, and not {chosen!r}.")
    candidates = [chosen] if chosen else [WEIGHTS, INDEX, *PICKLED_WEIGHTS]
    first = next(filter(ref.has, candidates), None)
    if first is None:
        raise ref.lacks(chosen or f"{WEIGHTS} or {INDEX}")
    names = weight_files(ref, [first])
    if absent := [name for name in names if not ref.has(name)]:
        raise ref.lacks(absent[0])
    index = None if names == [first] else ref.find(first)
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
        load.require_complete(set(missing))
        model.report_missing(missing)
    return load.plan


def _check_foreign(model: NamedModel, reader: Reader, meta_model: Any, download: bool) -> Plan:
    """Without `download`, a model that has no weights files is judged by its settings alone."""
    decode = any(name in model.arguments for name in ("requantize", "dequantize"))
    plan = Plan.empty(meta_model)
    has_flag = model.arguments.command != "inspect"
    with advising_requantize(REQUANTIZE if has_flag else "--requantize to `hf-quant quantize`"):
        if not decode:
            reader.require_exact()
        if download or model.stored.has_weights:
            model.stored.open_tensors(headers_only=not download)
            weights = ForeignWeights(reader, meta_model, decode=decode)
            plan.layouts |= weights.manifest
            plan.layouts |= plan.unstored_partners(weights.floats)
        elif not decode:
            plan.layouts |= expected_manifest(reader, meta_model)
            warnings.warn(
                f"{model.name} has no weights files, so its settings alone give these formats.",
                stacklevel=1,
            )
    return plan
