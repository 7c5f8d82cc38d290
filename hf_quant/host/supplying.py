"""Giving `from_pretrained` tensors that are made on demand, in place of the files' own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .patches import SUPPLY_PATCH, HostError

_SUPPLIED = "hf_quant_supplied_tensors"


class LazyTensor:
    """A tensor that is made when it is indexed, as the loader expects of a safetensors slice."""

    def __init__(self, shape: Sequence[int], read: Callable[[], Tensor]) -> None:
        self._shape, self.read = list(shape), read

    def get_shape(self) -> list[int]:
        return self._shape

    def __getitem__(self, index: Any) -> Tensor:
        whole = self.read()
        part = whole[index]
        # A view of one rank's share would keep the whole tensor in memory.
        return part if part.numel() == whole.numel() else part.clone()


def supply_tensors(model: nn.Module, tensors: Mapping[str, LazyTensor]) -> None:
    """Make the load that is under way read these tensors, and none of the checkpoint's files."""
    SUPPLY_PATCH.apply()
    vars(model)[_SUPPLIED] = tensors


def require_tensors_taken(model: nn.Module) -> None:
    """Raise if the loader passed supplied tensors by, as it has then taken codes for weights."""
    if _SUPPLIED in vars(model):
        raise HostError.about("transformers", "from_pretrained did not call _load_pretrained_model")


@SUPPLY_PATCH.replaces("PreTrainedModel._load_pretrained_model")
def _load_supplied_tensors(original: Callable[..., Any]) -> Any:
    def load(
        model: nn.Module, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if _SUPPLIED in vars(model):
            state_dict, checkpoint_files = vars(model).pop(_SUPPLIED), None
        return original(model, state_dict, checkpoint_files, *args, **kwargs)

    return staticmethod(load)
