"""What the tests of the readers of other tools' checkpoints share."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hf_quant.checkpoint.checks import CheckpointFiles
from hf_quant.checkpoint.model_ref import ModelRef
from hf_quant.checkpoint.reader import HubFile
from hf_quant.interchange.readers import reader_for
from hf_quant.interchange.readers.base import Layer, NotExact
from hf_quant.interchange.stored_model import StoredModel
from support.converted import read_checkpoint, write_checkpoint

CHECKPOINTS = Path(__file__).parents[1] / "data" / "other_tools"


def reader_of(folder):
    return reader_for(StoredModel(ModelRef(folder)))


def reader_of_settings(settings, tensors=None, **config):
    """A reader with no tensors, unless some are given."""
    return reader_for(SimpleNamespace(quantization=settings, config=config, tensors=tensors))


def headers_only(reader):
    """The same reader as it is for a model on the Hub whose weights have not been fetched."""
    stored = reader.stored
    files = CheckpointFiles([HubFile("model.safetensors", stored.tensors._headers)])
    return reader_of_settings(stored.quantization, files, **stored.config)


def changed(source, folder, settings=(), tensors=()):
    """A copy of a checkpoint with other settings and tensors. None removes a tensor."""
    config, stored = read_checkpoint(source)
    config["quantization_config"] |= dict(settings)
    kept = {key: each for key, each in (stored | dict(tensors)).items() if each is not None}
    return write_checkpoint(folder, config, kept)


def layer(key, columns=128, own_name=None, is_transposed=False):
    name = key.removesuffix(".weight")
    return Layer(name, own_name or name, ("Linear",), columns, is_transposed)


def is_refused(reader):
    """Whether the settings alone show that the numbers cannot be kept."""
    try:
        reader.require_exact()
    except NotExact:
        return True
    return False


def assert_reads(folder, expected, *, is_transposed=False, roundings=0):
    """Check everything that a reader says of a checkpoint, and return the names of its formats.

    `expected` has each quantized weight as its writer decodes it, in its float shape and in any
    dtype. `is_transposed` is for stacks. `roundings` counts those in float32 by which the writer's
    order of operations may differ. A weight that cannot be kept has the format None.
    """
    reader = reader_of(folder)
    remote, formats = headers_only(reader), set()
    weights = reader.weights()
    assert weights.keys() == expected.keys() and remote.weights() == weights
    claimed = {key for keys in weights.values() for key in keys}
    for key in set(reader.stored.tensors) - claimed:
        assert reader.is_dropped(key) == key.endswith("_scale"), key
    for key, weight in expected.items():
        is_turned = is_transposed and weight.dim() == 3
        weight = weight.mT if is_turned else weight
        one = layer(key, weight.shape[-1], is_transposed=is_turned)
        decoded = reader.decode(one)
        assert decoded.dtype == torch.float32
        torch.testing.assert_close(
            decoded.to(weight.dtype), weight, atol=0, rtol=roundings * 2.0**-24
        )
        try:
            layout = remote.layout(one)
        except NotExact:
            for ask in (reader.layout, reader.read, remote.expected_format):
                with pytest.raises(NotExact):
                    ask(one)
            formats.add(None)
            continue
        packed = reader.read(one)
        packed.check(torch.device("cpu"))
        assert packed.layout == layout and torch.equal(packed.decode(), decoded), key
        formats.add(str(layout.format))
        if not is_refused(remote):  # Some layers may be exact although the checkpoint is not.
            assert remote.expected_format(one) == layout.format, key
    for key in set(reader.stored.tensors) - claimed:
        if key.endswith(("proj.weight", "lm_head.weight")):
            assert remote.expected_format(layer(key)) is None, key
    return formats
