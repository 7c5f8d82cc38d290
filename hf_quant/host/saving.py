"""Taking part in `save_pretrained` and `push_to_hub`, and the marks that they read."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.hub import PushToHubMixin

from .models import nested_configs

BeforeUpload = Callable[[str, str], None]  # given the saved folder and the repository's id


def extend_every_model(
    around_saving: Callable[[PreTrainedModel], contextlib.AbstractContextManager[None]],
    before_load_state_dict: Callable[[dict[str, Tensor], str], None],
) -> None:
    """The host asks a quantizer only about a model that it has marked, and a packed module does
    not know which models hold it. So these run for all, and must leave float ones alone."""
    base: Any = PreTrainedModel
    save, load = base.save_pretrained, base._load_from_state_dict

    @functools.wraps(save)
    def saving(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        with around_saving(self):
            return save(self, *args, **kwargs)

    @functools.wraps(load)
    def loading(self: nn.Module, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        before_load_state_dict(state_dict, prefix)
        return load(self, state_dict, prefix, *args, **kwargs)

    base.save_pretrained, base._load_from_state_dict = saving, loading


def mark_quantized(model: PreTrainedModel, quantizer: Any, before_upload: BeforeUpload) -> None:
    vars(model).update(
        hf_quantizer=quantizer,
        is_quantized=True,
        quantization_method=quantizer.quantization_config.quant_method,
        # Save under the model's own names: reverse conversions would split packed tensors.
        _weight_conversions=[],
        _upload_modified_files=functools.partial(_upload, before_upload),
    )
    model.config._is_quantized = True


def mark_float(model: PreTrainedModel) -> None:
    for name in (
        "hf_quantizer",
        "quantization_method",
        "_weight_conversions",
        "_upload_modified_files",
    ):
        vars(model).pop(name, None)
    for config in (model.config, *nested_configs(model.config)):
        for name in ("quantization_config", "_is_quantized"):
            vars(config).pop(name, None)
    vars(model)["is_quantized"] = False


@contextlib.contextmanager
def marked_for_one_save(
    model: PreTrainedModel, quantizer: Any, before_upload: BeforeUpload
) -> Iterator[None]:
    """For a model of which only a part is quantized: marked for good, Trainer would refuse it."""
    state = vars(model)
    names = ("hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions")
    previous = {name: state[name] for name in names if name in state}
    mark_quantized(model, quantizer, before_upload)
    try:
        yield
    finally:
        upload = state["_upload_modified_files"]  # push_to_hub uploads after the save
        mark_float(model)
        state.update(previous, _upload_modified_files=upload)


def state_dict_passed_to_save() -> dict[str, Tensor] | None:
    """`save_pretrained` replaces its `state_dict` argument with the quantizer's answer, without
    showing it to the quantizer. Ignoring it would save other weights than the caller gave."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != "save_pretrained":
        frame = frame.f_back
    return frame.f_locals.get("state_dict") if frame else None


def save_remote_code(model: PreTrainedModel, folder: Any, config: Any) -> None:
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)


class _UploadedModel(PushToHubMixin):
    """The upload needs nothing of the model but a class name, for its commit message."""


def _upload(before: BeforeUpload, working_dir: str, repo_id: str, *args: Any, **kwargs: Any) -> Any:
    # This is the one step after the host has written its own card over any that we had saved.
    before(working_dir, repo_id)
    return _UploadedModel()._upload_modified_files(working_dir, repo_id, *args, **kwargs)
