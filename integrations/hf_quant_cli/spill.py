"""Keeping a model's parameters in files while it loads, so that it need not fit in memory.

The model is an ordinary one, whose tensors map files that the system reads back as it needs them.
So `from_pretrained` and `save_pretrained` do all that they would do for any architecture.
"""

import contextlib
import gc
import itertools
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hf_quant.host.heap import release_freed_memory

# A process may hold only some 65,000 mappings, so small tensors stay in memory.
SMALLEST_BYTES = 1 << 14


@contextlib.contextmanager
def parameters_on_disk(home: Path) -> Iterator[None]:
    """Move each parameter that a module is given to a scratch file under `home`.

    Drop the model within the block: Windows and NFS cannot remove a file that is mapped.
    """
    folder, numbers = Path(tempfile.mkdtemp(dir=home)), itertools.count()

    def spill(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
        is_large = parameter.is_cpu and parameter.nbytes >= SMALLEST_BYTES
        if is_large and parameter.untyped_storage().filename is None:
            parameter.data = _mapped_copy(parameter.data, folder / str(next(numbers)))
            release_freed_memory()

    try:
        with register_module_parameter_registration_hook(spill):
            yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        gc.collect()  # A model holds reference cycles, so its files may still be mapped.
        try:
            shutil.rmtree(folder)
        except OSError as error:  # Raising would cost the user the finished model.
            warnings.warn(f"Delete the scratch folder {folder.name}: {error}", stacklevel=1)


def _mapped_copy(tensor: torch.Tensor, path: Path) -> torch.Tensor:
    # The file is written first, as a full disk would kill a process that wrote through a mapping.
    path.write_bytes(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    mapped = torch.from_file(str(path), shared=True, size=tensor.numel(), dtype=tensor.dtype)
    return mapped.view(tensor.shape)
