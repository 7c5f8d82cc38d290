"""The meta model: a float model on the meta device, with every name and shape but no weights."""

import copy
from typing import Any

import torch

from .. import host


def meta_model(
    model_class: Any, config: Any, dtype: torch.dtype | None = None, trust_remote_code: bool = False
) -> Any:
    """The model as a load first builds it, even if `config` is that of a quantized model.

    `dtype` defaults to the config's, and then to float32. The config is not changed.
    """
    config = copy.deepcopy(config)
    host.mark_config_float(config)
    dtype = dtype or config.dtype or torch.float32
    return host.meta_model(model_class, config, dtype, trust_remote_code)
