import json
import os

import pytest
import torch
from safetensors.torch import save_file

from hf_quant import CheckpointError
from hf_quant.checkpoint.files import INDEX, WEIGHTS
from hf_quant.checkpoint.model_ref import ModelRef
from hf_quant.checkpoint.reader import DTYPES, CheckpointReader, weight_files


def test_every_dtype_reads_as_it_was_written(tmp_path):
    data = torch.arange(16, dtype=torch.uint8).view(2, 8) % 2
    tensors = {name: data.clone().view(dtype) for name, dtype in DTYPES.items()}
    save_file(tensors | {"empty": torch.zeros(0), "scalar": torch.tensor(3.0)}, tmp_path / WEIGHTS)
    reader = CheckpointReader([tmp_path / WEIGHTS])
    for name, tensor in tensors.items():
        found, meta = reader.read(name), reader.meta_tensor(name)
        assert found.dtype == meta.dtype == tensor.dtype and meta.shape == tensor.shape
        assert torch.equal(found.view(torch.uint8), data)
    assert reader.read("empty").shape == (0,) and reader.read("scalar") == 3
    with pytest.raises(CheckpointError, match="lacks absent"):
        reader.read("absent")


def test_damaged_files_are_named(tmp_path):
    first, second = tmp_path / "1.safetensors", tmp_path / "2.safetensors"
    for path in (first, second):
        save_file({"a": torch.ones(4096)}, path)
    with pytest.raises(CheckpointError, match=r"a is in two shards: .*1\.safe.* and .*2\.safe"):
        CheckpointReader([first, second])
    reader = CheckpointReader([first])
    os.truncate(first, 100)
    with pytest.raises(CheckpointError, match=r"Cannot read a in .*1\.safetensors"):
        reader.read("a")
    for path in (first, tmp_path / "absent"):
        with pytest.raises(CheckpointError, match=f"{path.name} is missing or damaged"):
            CheckpointReader([path])


def test_a_single_file_wins_over_an_index(tmp_path):
    ref = ModelRef(tmp_path)
    assert weight_files(ref) == []
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "2", "b": "1", "c": "2"}}))
    assert weight_files(ref) == ["1", "2"]
    (tmp_path / WEIGHTS).touch()
    assert weight_files(ref) == [WEIGHTS]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "does not hold a JSON object"),
        ("{}", "has no weight_map"),
        ('{"weight_map": {"a": 3}}', "lists 3"),
        ('{"weight_map": {"a": "../x"}}', "not a file in its folder"),
        ('{"weight_map": {"a": "/x"}}', "not a file in its folder"),
    ],
)
def test_a_bad_index(tmp_path, index, message):
    (tmp_path / INDEX).write_text(index)
    with pytest.raises(CheckpointError, match=message):
        weight_files(ModelRef(tmp_path))
