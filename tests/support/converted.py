"""What the tests of `hf_quant.convert` share."""

import json

import torch
from safetensors.torch import load_file, save, save_file

import hf_quant
from hf_quant import HfQuantConfig
from support.backends import relative_error
from support.tiny import TOKENS, load, logits, packed_entries, twin


def write_checkpoint(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    contiguous = {key: each.contiguous() for key, each in tensors.items()}
    save_file(contiguous, folder / "model.safetensors")
    return folder


def read_checkpoint(folder):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_text()), tensors


def same_bytes(first, second):
    """Markers are NaN, so they are not equal as numbers."""
    return save(first) == save(second)


def converted(source, out, **options):
    """Convert, and load on the native kernels, which run or raise."""
    hf_quant.convert(source, out)
    model, info = load(out, HfQuantConfig(backend="native"), output_loading_info=True, **options)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert {entry.backend for entry in packed_entries(model).values()} == {"native"}
    return model


def assert_holds(model, expected, folder, tolerance=1e-5):
    """`expected` has each quantized weight as its writer decodes it, by its source's name."""
    decoded = twin(model)
    decoded.save_pretrained(folder)
    found = load_file(folder / "model.safetensors")
    for key, weight in expected.items():
        assert torch.equal(found[key].to(weight.dtype), weight), key
    assert sum(each.weights for each in packed_entries(model).values()) == sum(
        each.numel() for each in expected.values()
    )
    tokens = TOKENS % model.config.vocab_size
    assert relative_error(logits(model, tokens), logits(decoded, tokens)) < tolerance
