"""The one file in which `hf_quant.save` keeps a module of any kind.

It is a safetensors file. Its metadata holds the record that a Transformers checkpoint keeps in its
config, so that one rename replaces all of an earlier save.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..config import HfQuantConfig
from ..config.manifest import CheckpointError
from .checks import CheckpointFiles
from .files import Location
from .folder import resolve_folder, staging_folder
from .replace import flush
from .shards import writing_weights

FILE, KEY = "hf_quant.safetensors", "hf_quant"


def write_module_file(
    folder: Location,
    tensors: Mapping[str, Tensor],
    record: HfQuantConfig,
    dtypes: Mapping[str, torch.dtype],
) -> None:
    """Write the file in one rename. `dtypes` has the float dtype of each packed weight."""
    first_names: dict[int, str] = {}
    stored, shared, storages = {}, {}, set()
    for name, tensor in tensors.items():
        if (first := first_names.setdefault(id(tensor), name)) != name:
            shared[name] = first
            continue
        own = tensor.detach().cpu().contiguous()
        # safetensors refuses two views of one storage.
        stored[name] = own.clone() if own.untyped_storage().data_ptr() in storages else own
        storages.add(own.untyped_storage().data_ptr())
    contents = {
        "quantization_config": record.to_dict(),
        "shared": shared,
        "dtypes": {name: str(dtype).removeprefix("torch.") for name, dtype in dtypes.items()},
    }
    target = resolve_folder(folder)
    with staging_folder(folder) as staging:
        with writing_weights(staging):
            save_file(stored, staging / FILE, {"format": "pt", KEY: json.dumps(contents)})
        flush(staging / FILE)
        target.mkdir(parents=True, exist_ok=True)
        os.replace(staging / FILE, target / FILE)


class ModuleFile(CheckpointFiles):
    """A file that `write_module_file` wrote. Opening it reads only its header.

    Attributes:
        record: The settings, with the manifest of the packed weights.
        shared: For each tensor that is stored under another name, that name.
        dtypes: For each packed weight, the dtype of the float one.
    """

    def __init__(self, folder: Location) -> None:
        path = resolve_folder(folder) / FILE
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} has no {FILE}, so hf_quant.save did not write it. Open what "
                "save_pretrained wrote with from_pretrained."
            )
        super().__init__([path])
        try:
            with safe_open(path, framework="pt") as file:
                contents = json.loads(file.metadata()[KEY])
            self.record: HfQuantConfig = HfQuantConfig.from_dict(contents["quantization_config"])
            self.shared = {str(name): str(first) for name, first in contents["shared"].items()}
            names = self.record.manifest or ()
            self.dtypes = {name: _float_dtype(contents["dtypes"][name]) for name in names}
        except CheckpointError:
            raise
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path} has no valid record of hf_quant: {error!r}") from error


def _float_dtype(name: Any) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"{name!r:.80} is not a float dtype")
    return dtype
