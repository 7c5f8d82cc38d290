"""Transformers' own automatic device maps, for real models' shapes on pretend GPUs."""

import collections

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import accelerate

from hf_quant import HfQuantConfig
from hf_quant.loading import quantizing, room
from hf_quant.quantizer import HfQuantQuantizer

GIB = 1 << 30
SHAPES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 64, 80)}


@pytest.fixture
def layers_on(monkeypatch):
    """Counts the layers that a map puts on each device."""
    monkeypatch.setattr(accelerate, "get_max_memory", dict)
    monkeypatch.setattr(quantizing.FloatWeights, "in_files", lambda *_: None)

    def count(name, method, cards, strategy="auto"):
        names = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
        shape = dict(zip(names, SHAPES[name], strict=True))
        config = AutoConfig.for_model("llama", vocab_size=128256, num_key_value_heads=8, **shape)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        quantizer = HfQuantQuantizer(HfQuantConfig(method=method), pre_quantized=False)
        quantizer.preprocess_model(model, device_map=strategy)
        quantizer.update_weight_conversions([])
        free = {index: int(size * GIB) for index, size in enumerate(cards)}
        monkeypatch.setattr(room, "free_bytes", free.get)
        places = accelerate._get_device_map(model, strategy, free | {"cpu": 200 * GIB}, quantizer)
        layers = (f"model.layers.{i}.mlp.up_proj.weight" for i in range(config.num_hidden_layers))
        return collections.Counter(accelerate.get_device(places, layer) for layer in layers)

    return count


@pytest.mark.parametrize(("name", "cards"), [("70B", [44] * 4), ("8B", [23, 23]), ("8B", [11.5])])
def test_calibration_keeps_the_map_of_a_model_that_fits(name, cards, layers_on):
    calibrated = layers_on(name, "calibrated", cards)
    assert set(calibrated) == set(range(len(cards)))
    assert calibrated == layers_on(name, "search", cards)


def test_the_solver_gets_its_room_if_the_model_can_spare_it(layers_on):
    assert layers_on("8B", "search", [14, 23], "sequential") == {0: 32}
    calibrated = layers_on("8B", "calibrated", [14, 23], "sequential")
    assert set(calibrated) == {0, 1}


def test_the_search_keeps_room_on_a_full_gpu(layers_on, monkeypatch):
    with_room = layers_on("70B", "search", [23])
    monkeypatch.setattr(quantizing.QuantizingLoad, "rooms", lambda self: ())
    assert 0 < with_room[0] < layers_on("70B", "search", [23])[0]
