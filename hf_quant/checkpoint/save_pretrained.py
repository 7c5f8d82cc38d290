"""The wrapper of `PreTrainedModel.save_pretrained`, which saves a checkpoint whole or not at all.

Transformers writes into a staging folder, and the finished files then replace the old ones.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import ADAPTER_CONFIG_NAME

from .. import host
from ..config import QUANT_METHOD, HfQuantConfig
from ..config.manifest import CheckpointError
from ..host.patches import MODEL_PATCHES, HostError
from ..nn.module import holds_packed
from .card_metadata import complete_card
from .files import CONFIG, read_json_object
from .folder import staging_folder
from .reader import CheckpointReader
from .replace import replace_checkpoint
from .save import clear_nested_records, describe, has_record, tensors_to_save, why_unloadable
from .shards import writing_weights


@dataclass
class _Save:
    """What the wrapper and the quantizer's hook tell each other during one save."""

    state_dict: dict[str, Tensor] | None
    hook_ran: bool = False


_current_save: ContextVar[_Save] = ContextVar("hf_quant_save")


def state_for_current_save(model: PreTrainedModel, settings: HfQuantConfig) -> dict[str, Tensor]:
    """The quantizer's answer to Transformers, which saves it in place of `state_dict`."""
    save = _current_save.get(None)
    if save is None:
        raise RuntimeError(
            "This call of save_pretrained went around hf_quant, so it could save the wrong "
            "weights. Call model.save_pretrained(...) itself, and not a reference to that method "
            "from before the first model was quantized."
        )
    save.hook_ran = True
    state = model.state_dict() if save.state_dict is None else save.state_dict
    return tensors_to_save(model, settings, state)


def card_writer(quantizer: Any) -> Callable[[Any, str], None]:
    """What a push calls with the saved folder and the repository's id, just before it uploads."""
    return functools.partial(complete_card, origin=getattr(quantizer, "origin", None))


@MODEL_PATCHES.wraps("PreTrainedModel.save_pretrained")
def _save_pretrained(
    original: Callable[..., Any], model: PreTrainedModel, /, *args: Any, **kwargs: Any
) -> Any:
    if holds_packed(model):
        return _save_quantized(original, model, host.save_arguments(original, *args, **kwargs))
    if has_record(model):  # It was built from a quantized model's config, or has been emptied.
        host.mark_float(model)
    folder = args[0] if args else kwargs.get("save_directory")
    if isinstance(folder, str | os.PathLike) and _packed_record(Path(folder)) is not None:
        arguments = host.save_arguments(original, *args, **kwargs)
        if not arguments.get("distributed_checkpoint"):
            return _save_whole(lambda **given: original(model, **given), model, arguments)
    return original(model, *args, **kwargs)


def _save_quantized(
    original: Callable[..., Any], model: PreTrainedModel, arguments: dict[str, Any]
) -> None:
    if arguments.get("distributed_checkpoint"):
        raise ValueError(
            "A model quantized by hf_quant cannot be saved with distributed_checkpoint=True, as "
            "Transformers could not load the result. Leave it out: the ranks then gather the "
            "packed weights, and the checkpoint loads on any number of ranks."
        )

    def write(**given: Any) -> None:
        save = _Save(given.get("state_dict"))
        token = _current_save.set(save)
        try:
            # Converting the keys back to a float checkpoint's would split the packed tensors.
            original(model, **{**given, "save_original_format": False})
        finally:
            _current_save.reset(token)
        if not save.hook_ran:
            raise HostError.about(
                "transformers", "save_pretrained did not call get_state_dict_and_metadata"
            )

    with _marked(model):
        _save_whole(write, model, arguments)


def _save_whole(
    write: Callable[..., Any], model: PreTrainedModel, arguments: dict[str, Any]
) -> None:
    """Call `write(**arguments)` with a staging folder, then move its files in and upload them."""
    os.makedirs(arguments["save_directory"], exist_ok=True)
    target = Path(os.path.abspath(arguments["save_directory"]))
    variant = arguments.get("variant") or ""
    if not host.saves_only_adapter(model):  # Every rank checks, so that all of them raise.
        _require_replaceable(model, target, variant)
        if (target / ADAPTER_CONFIG_NAME).exists():
            warnings.warn(
                f"{target} also holds an adapter, which from_pretrained will apply to this model. "
                f"If that is not intended, remove {ADAPTER_CONFIG_NAME}.",
                stacklevel=2,
            )
    if host.saves_on_this_rank(model, arguments.get("is_main_process", True)):
        upload = host.PostponedUpload()
        with staging_folder(target) as staging:
            default_repo = {"repo_id": target.name} if arguments.get("push_to_hub") else {}
            with writing_weights(staging), upload.catching(model):
                write(**{**default_repo, **arguments, "save_directory": str(staging)})
            _require_other_variants_intact(staging, target, variant)
            if not host.saves_only_adapter(model):
                _require_no_loss(model, arguments.get("state_dict"), staging, target)
            if upload.repo_id is not None:
                card_writer(host.quantizer_of(model))(staging, upload.repo_id)
            names = replace_checkpoint(staging, target)
        upload.send(target, names)
    else:  # This rank writes nothing, but it may have to send its part of each weight.
        write(**{**arguments, "push_to_hub": False})
    # Transformers has made the ranks wait once already, but the files were not in place then.
    host.wait_for_saving_rank(model)


def _require_replaceable(model: PreTrainedModel, target: Path, variant: str) -> None:
    if host.holds_distributed_checkpoint(target):
        raise FileExistsError(
            f"{target} holds a distributed checkpoint, which would be loaded in place of this "
            "model. Save to another folder."
        )
    replaced = [path for path in target.iterdir() if host.variant_of(path.name) == variant]
    in_use = set(map(os.path.realpath, host.offload_files(model)))
    for path in replaced:
        if os.path.realpath(path) in in_use:
            raise ValueError(
                f"The model's offloaded weights are read from {path}, which this save would "
                "replace. Save to another folder."
            )


def _require_other_variants_intact(staging: Path, target: Path, variant: str) -> None:
    """Raise if the new config would not fit the folder's other variants, which share it."""
    variants = host.weights_by_variant(target).items()
    others = [path.name for each, paths in variants if each != variant for path in paths]
    has_configs = (staging / CONFIG).is_file() and (target / CONFIG).is_file()
    if others and has_configs and _packed_record(staging) != _packed_record(target):
        raise FileExistsError(
            f"{target} holds another variant, {min(others)}, which could not be loaded with this "
            f"model's {CONFIG}. Save to another folder, or remove that variant."
        )


def _require_no_loss(
    model: PreTrainedModel, state_dict: dict[str, Tensor] | None, staging: Path, target: Path
) -> None:
    """Raise if files that would not load are about to replace a checkpoint.

    They may replace an earlier save of the same tensors, since a program may save a few of its
    tensors again and again.
    """
    if not host.weights_by_variant(target) or not (fault := why_unloadable(model, state_dict)):
        return
    if _packed_record(staging) != _packed_record(target) or _shapes(staging) != _shapes(target):
        raise ValueError(
            f"This save would replace the checkpoint in {target} by one that cannot be loaded: "
            f"{fault}. Correct that, or save to another folder."
        )


def _shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in a folder's safetensors weights, whatever their variant."""
    paths = (path for paths in host.weights_by_variant(folder).values() for path in paths)
    readers = (CheckpointReader([path]) for path in paths if path.suffix == ".safetensors")
    return {key: reader.shape(key) for reader in readers for key in reader}


def _packed_record(folder: Path) -> Any:
    """The list of packed weights in a folder's config, or None if hf_quant did not save it."""
    try:
        record = read_json_object(folder / CONFIG).get("quantization_config")
    except (OSError, CheckpointError):
        return None
    if isinstance(record, dict) and record.get("quant_method") == QUANT_METHOD:
        return record.get("packed")
    return None


@contextlib.contextmanager
def _marked(model: PreTrainedModel) -> Iterator[None]:
    """Make Transformers ask our quantizer about this model, however it came to be packed."""
    method = host.quantization_method(model)
    if method == QUANT_METHOD:
        try:
            yield
        finally:
            clear_nested_records(model)
    elif method is None:
        quantizer = quantizer_of_part(model)
        with host.marked_for_one_save(model, quantizer, card_writer(quantizer)):
            yield
    else:
        raise ValueError(f"A model quantized by both hf_quant and {method} cannot be saved.")


def quantizer_of_part(model: nn.Module) -> Any:
    """The quantizer of the first quantized part, or a new one if no part has brought its own."""
    for quantizer in map(host.quantizer_of, model.modules()):
        if isinstance(getattr(quantizer, "quantization_config", None), HfQuantConfig):
            return quantizer
    formats = [layout.format for layout in describe(model).values()]
    settings = HfQuantConfig(formats[0].weights)
    if not any(fmt.is_compact for fmt in formats):
        settings.keep_float_scales()
    return AutoHfQuantizer.from_config(settings, pre_quantized=False)
