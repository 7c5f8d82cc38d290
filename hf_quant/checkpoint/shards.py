"""Writing tensors to safetensors files, one shard at a time."""

import contextlib
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .files import INDEX, WEIGHTS, Location, write_json

SHARD_BYTES = 1 << 30


@contextlib.contextmanager
def writing_weights(folder: Path) -> Iterator[None]:
    """Make the safetensors files that the block writes in `folder` behave as other files do.

    The library reports a full disk as an error of its own, which becomes an `OSError` here. It also
    lets only a file's owner read it, so the files are given the mode that any new file would get.
    """
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"Cannot write the weights: {error}") from error
    sample = folder / f".mode-{uuid.uuid4().hex[:8]}"
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        sample.touch()
        try:
            for path in folder.glob("*.safetensors"):
                shutil.copymode(sample, path)
        finally:
            sample.unlink()


def write_tensors(
    folder: Location, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int = SHARD_BYTES
) -> int:
    """Write named tensors as they come, holding one shard at most. Returns their bytes.

    The result is model.safetensors or, past `shard_bytes`, numbered shards and their index.
    """
    root, shard_of, total = Path(folder), {}, 0
    shard: dict[str, Tensor] = {}
    count = held = 0
    for name, tensor in tensors:
        if name in shard_of:
            raise ValueError(f"Two tensors are named {name}.")
        if shard and held + tensor.nbytes > shard_bytes:
            _write_shard(shard, root / f"{count}.safetensors")
            shard, held, count = {}, 0, count + 1
        # safetensors refuses views and shared memory, and a view would keep all of its base alive.
        shard[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        shard_of[name] = count
        held, total = held + tensor.nbytes, total + tensor.nbytes
    _write_shard(shard, root / (f"{count}.safetensors" if count else WEIGHTS))
    if count:
        files = [
            f"model-{index + 1:05}-of-{count + 1:05}.safetensors" for index in range(count + 1)
        ]
        for index, file in enumerate(files):
            (root / f"{index}.safetensors").rename(root / file)
        weight_map = {name: files[index] for name, index in sorted(shard_of.items())}
        write_json(root / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total


def _write_shard(shard: dict[str, Tensor], path: Path) -> None:
    with writing_weights(path.parent):
        save_file(shard, path, metadata={"format": "pt"})
