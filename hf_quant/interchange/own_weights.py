"""One of our checkpoints as a float model's tensors, which are decoded one at a time."""

import copy
import functools
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.ops.decode import dequantize

from .. import host
from ..checkpoint.checks import CheckpointFiles, missing_weights
from ..config import HfQuantConfig
from ..loading.prequantized import PrequantizedLoad


def decoded_weights(
    model: PreTrainedModel, settings: dict[str, Any], paths: Any, conversions: list[Any]
) -> dict[str, host.LazyTensor]:
    """`model` is a float meta model, which is not changed."""
    model, config = copy.deepcopy(model), HfQuantConfig.from_dict(settings)
    # Planning an ordinary load checks the files, and finds each tensor's name in the model.
    load = PrequantizedLoad(model, config, None, paths, conversions)
    files, manifest, state = CheckpointFiles(paths), config.manifest or {}, load.float_state

    def decode(name: str) -> Tensor:
        saved = load.saved_names[name]
        weight, dtype = files.read_packed(saved, manifest[saved]), state[name].dtype
        return load.plan.sites[name].orientation.from_matrices(dequantize(weight, dtype))

    stored = {key: functools.partial(files.read, key) for key in files.float_names(manifest)}
    readers = host.weight_readers(model, load.conversions, stored)
    for name, saved in load.saved_names.items():
        if files.is_packed(saved):
            readers[name] = functools.partial(decode, name)
    load.require_complete(set(missing_weights(model, readers)))
    return {
        name: host.LazyTensor(state[name].shape if name in state else (), read)
        for name, read in readers.items()
    }
