import pytest
import torch
from safetensors.torch import save

from hf_quant import host
from hf_quant.checkpoint.meta_model import meta_model
from hf_quant.loading.rereading import FloatWeights
from support.tiny import tiny_model

NAME = "model.layers.0.mlp.up_proj.weight"


def test_a_weight_is_read_again_unless_its_file_has_changed(tmp_path):
    model, path = tiny_model(), tmp_path / "model.safetensors"
    weight, empty = model.get_parameter(NAME).detach(), meta_model(type(model), model.config)
    path.write_bytes(save({NAME: weight}))
    weights = FloatWeights.in_files(empty, [str(path)], host.own_conversions(empty))
    weights.remember(NAME, weight)
    assert torch.equal(weights.read(NAME), weight)
    path.write_bytes(save({NAME: weight + 1}))
    with pytest.raises(ValueError, match="changed in the checkpoint"):
        weights.read(NAME)
