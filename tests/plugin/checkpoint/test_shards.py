import json
import os

import torch
from safetensors.torch import load_file

from hf_quant.checkpoint.shards import write_tensors


def test_shards_are_written_as_tensors_come(tmp_path):
    def tensors():
        for index in range(5):
            base = torch.full((4, 4), float(index))
            assert len(os.listdir(tmp_path)) == max(index - 1, 0) // 2
            yield f"t{index}", base.T

    assert write_tensors(tmp_path, tensors(), shard_bytes=128) == 5 * 64
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"]["t4"] == "model-00003-of-00003.safetensors"
    for name, file in index["weight_map"].items():
        assert (load_file(tmp_path / file)[name] == int(name[1])).all()
    assert len(os.listdir(tmp_path)) == 4
