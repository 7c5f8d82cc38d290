"""What the tests of PEFT share."""

import copy
import functools

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from support.backends import relative_error
from support.tiny import TOKENS, packed_entries, quantized, tiny_model

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
EVERYWHERE = {"target_modules": ["q_proj", "v_proj"], "target_parameters": EXPERTS}


@functools.cache
def _packed(model_type, auto, dtype, tied, settings):
    changes = {"tie_word_embeddings": True} if tied else {}
    model = tiny_model(model_type, auto, dtype, **changes)
    model = quantized(model, **{"backend": "native", **dict(settings)})
    assert {entry.backend for entry in packed_entries(model).values()} == {"native"}
    return model


def packed_model(
    model_type="mixtral", auto=AutoModelForCausalLM, dtype=torch.float32, tied=False, **settings
):
    """A new tiny int4 model that runs on the native backend."""
    return copy.deepcopy(_packed(model_type, auto, dtype, tied, tuple(settings.items())))


def lora(**settings):
    """Its factors are both random, so it changes the model and both get gradients."""
    return LoraConfig(**{"r": 4, "lora_alpha": 6, "init_lora_weights": False, **settings})


def adapted(model, config=None, **settings):
    """The same seed gives a model and its twin the same adapter."""
    torch.manual_seed(1)
    return get_peft_model(model, copy.deepcopy(config) or lora(**settings))


def gradients(model, tokens=TOKENS):
    """The loss, and the gradient of everything that is trained."""
    model.zero_grad()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    trained = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return {"loss": loss.detach(), **trained}


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys() and len(expected) > 1
    for name in expected:
        assert expected[name].any(), name
        assert relative_error(actual[name], expected[name]) < 1e-4, name
