"""Taking part in `save_pretrained` and `push_to_hub`, and marking a model as quantized."""

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from .keys import saving_conversions
from .models import nested_configs
from .modules import replaced
from .patches import HostError, require
from .weight_files import superseded_files

BeforeUpload = Callable[[str, str], None]  # It is given the saved folder and the repository's id.

_UPLOAD = "_upload_modified_files"
_MARKS = ("hf_quantizer", "is_quantized", "quantization_method", "hqq_quantized")
# Wrappers hold their module under these names. That of activation checkpointing leaves its name out
# of a state dict. Those of `torch.compile` and PEFT do not, so no load would find their weights.
_HIDDEN_WRAPPER = "_checkpoint_wrapped_module"
_VISIBLE_WRAPPERS = ("_orig_mod", "base_layer")
_ADAPTER_WRAPPERS = ("base_layer", "original_module", "token_adapter")


def quantizer_of(module: nn.Module) -> Any:
    """The quantizer that is set on this very module, or None."""
    return vars(module).get("hf_quantizer")


def set_quantizer(module: nn.Module, quantizer: Any) -> None:
    vars(module)["hf_quantizer"] = quantizer


def remove_quantizer(module: nn.Module) -> None:
    vars(module).pop("hf_quantizer", None)


def quantization_method(module: nn.Module) -> str | None:
    return vars(module).get("quantization_method")


def mark_quantized(model: PreTrainedModel, quantizer: Any, before_upload: BeforeUpload) -> None:
    """Set a quantized model's attributes. `patches.OBJECT_CHANGES` gives the reason for each."""
    require(f"transformers:PreTrainedModel.{_UPLOAD}")
    _reset_conversions(model)
    vars(model).update(
        hf_quantizer=quantizer,
        is_quantized=True,
        quantization_method=quantizer.quantization_config.quant_method,
        hqq_quantized=True,
        _upload_modified_files=functools.partial(_upload, before_upload),
    )
    model.config._is_quantized = True


def mark_float(model: PreTrainedModel) -> None:
    _reset_conversions(model)
    for name in (*_MARKS, _UPLOAD):
        vars(model).pop(name, None)
    mark_config_float(model.config)
    vars(model)["is_quantized"] = False


def mark_config_float(config: PreTrainedConfig) -> None:
    for each in (config, *nested_configs(config)):
        for name in ("quantization_config", "_is_quantized"):
            vars(each).pop(name, None)


def _reset_conversions(model: PreTrainedModel) -> None:
    """Replace the conversions that the loader has recorded by the architecture's own.

    The recorded ones refer to the finished load, and may rename packed tensors. They cannot just be
    removed, because `generate(use_mtp=True)` loads its draft layers with them.
    """
    if "_weight_conversions" in vars(model):
        vars(model)["_weight_conversions"] = saving_conversions(model)


@contextlib.contextmanager
def marked_for_one_save(
    model: PreTrainedModel, quantizer: Any, before_upload: BeforeUpload
) -> Iterator[None]:
    """Mark the parent of a quantized part. If it stayed marked, Trainer would refuse it."""
    state = vars(model)
    previous = {name: state[name] for name in (*_MARKS, "_weight_conversions") if name in state}
    try:
        mark_quantized(model, quantizer, before_upload)
        yield
    finally:
        mark_float(model)
        # `push_to_hub` uploads after the save has returned, so this one mark stays.
        state.update(previous, _upload_modified_files=functools.partial(_upload, before_upload))


def save_arguments(save: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call of `save_pretrained` by name, without the model."""
    signature = inspect.signature(save)
    for name in ("save_directory", "state_dict", "save_original_format"):
        if name not in signature.parameters:
            raise HostError.about("transformers", f"save_pretrained has no argument {name}")
    positional = signature.bind_partial(None, *args).arguments
    return dict(list(positional.items())[1:], **kwargs)


def state_key(name: str) -> str:
    """The key in a state dict of the parameter at this path."""
    return name.replace(f"{_HIDDEN_WRAPPER}.", "")


def unwrapped_name(name: str) -> str:
    """The name that the parameter at this path had before its module was wrapped."""
    return ".".join(step for step in state_key(name).split(".") if step not in _ADAPTER_WRAPPERS)


def is_wrapped_key(key: str) -> bool:
    """Whether a state dict's key has the name of a wrapper in it, which a loaded model lacks."""
    return any(step in _VISIBLE_WRAPPERS for step in key.split("."))


def saves_on_this_rank(model: PreTrainedModel, is_main_process: bool) -> bool:
    return model.should_save_on_this_rank(is_main_process)


def wait_for_saving_rank(model: PreTrainedModel) -> None:
    """Wait for all the ranks that a model is split across. Any other model returns at once."""
    model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))


def saves_only_adapter(model: PreTrainedModel) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def holds_distributed_checkpoint(folder: Path) -> bool:
    """Whether the loader would read this folder as the result of `distributed_checkpoint=True`."""
    try:
        find = require("transformers.modeling_utils:get_distributed_checkpoint_dir")
    except HostError:  # Transformers 5.17 reads no such folders.
        return False
    return find(str(folder), "", None, None) is not None


def save_remote_code(model: PreTrainedModel, folder: Any, config: Any) -> None:
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)


class PostponedUpload:
    """Holds back the upload that ends `save_pretrained(push_to_hub=True)`."""

    def __init__(self) -> None:
        self.repo_id: str | None = None  # It stays None if the save did not ask for an upload.
        self._options: dict[str, Any] = {}

    def catching(self, model: PreTrainedModel) -> contextlib.AbstractContextManager[None]:
        def remember(folder: str, repo_id: str, files_timestamps: Any, **options: Any) -> None:
            self.repo_id, self._options = repo_id, options

        return replaced(model, _UPLOAD, remember)

    def send(self, folder: Path, names: Collection[str]) -> None:
        if self.repo_id is not None:
            _commit(folder, names, self.repo_id, **self._options)


def _upload(
    before: BeforeUpload,
    working_dir: str,
    repo_id: str,
    files_timestamps: dict[str, float],
    **options: Any,
) -> Any:
    """Stands in for a model's `_upload_modified_files`. Pickles refer to it by this name."""
    # Transformers writes its own card just before it uploads, so ours can be added only now.
    before(working_dir, repo_id)
    root = Path(working_dir)
    changed = {
        name
        for name in os.listdir(root)
        if (root / name).stat().st_mtime > files_timestamps.get(name, -math.inf)
    }
    files = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    names = [path.as_posix() for path in files if path.parts[0] in changed]
    return _commit(root, names, repo_id, **options)


def _commit(
    folder: Path,
    names: Collection[str],
    repo_id: str,
    commit_message: str | None = None,
    token: bool | str | None = None,
    create_pr: bool = False,
    revision: str | None = None,
    commit_description: str | None = None,
) -> Any:
    """Upload files and delete the weights that they supersede, in one commit."""
    api = HfApi(token=token, library_name="hf_quant")
    if revision is not None and not revision.startswith("refs/pr"):
        try:
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        except HfHubHTTPError as error:
            # Anyone may open a pull request against a branch that they could not have created.
            if not (create_pr and error.response.status_code == 403):
                raise
    try:
        existing = api.list_repo_files(repo_id, revision=revision)
    except RevisionNotFoundError:  # The repository has no commit yet.
        existing = []
    return api.create_commit(
        repo_id,
        [
            *(CommitOperationAdd(name, folder / name) for name in names),
            *(CommitOperationDelete(name) for name in superseded_files(existing, names)),
        ],
        commit_message=commit_message or "Upload model",
        commit_description=commit_description,
        create_pr=create_pr,
        revision=revision,
    )
