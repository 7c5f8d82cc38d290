"""What the tests of fused generation share: lively models, and a record of what ran fused."""

import contextlib
import copy
import functools
import inspect
from collections import Counter
from importlib import import_module
from unittest import mock

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, LlamaModel

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.fusion import preparing
from hf_quant_kernels import selfcheck
from hf_quant_kernels.native import bindings
from support.backends import relative_error
from support.tiny import TOKENS, unfused
from support.tiny_configs import tiny_config

NATIVE_FUNCTIONS = {
    "layers": "hfq_decoder_layers",
    "mlp": "hfq_gated_mlp",
    "moe": "hfq_moe_block",
    "attention": "hfq_attention",
    "head": "hfq_projections",
}
# What `forward` and its result call the cache in this version of Transformers.
CACHE = (
    "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
)
PROMPT = TOKENS[:, :5]
LEFT_PADDED = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
FLOAT32_ROUNDING = 2e-5  # of logits, after a few layers


class Calls(Counter):
    def take(self):
        """The names of what has run since this was last asked."""
        names = set(self)
        self.clear()
        return names


@contextlib.contextmanager
def native_calls():
    """Count the calls of the native library's fused functions, but for first-use comparisons.

    A prepared model keeps the function that it found, so it must first run inside this block.
    """
    calls, library, checks = Calls(), bindings.load().functions, []

    def spy(name, function, *arguments):
        if not checks and not preparing._is_comparing.get():
            calls[name] += 1
        return function(*arguments)

    def check(*arguments, disagreement=selfcheck.disagreement, **named):
        checks.append(None)
        try:
            return disagreement(*arguments, **named)
        finally:
            checks.pop()

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(selfcheck, "disagreement", check))
        for name, symbol in NATIVE_FUNCTIONS.items():
            function = functools.partial(spy, name, getattr(library, symbol))
            patches.enter_context(mock.patch.object(library, symbol, function))
        yield calls


def lively_model(model_type="llama", auto=AutoModelForCausalLM, attention=None, **changes):
    """A float model in which every part matters: attention is sharp, and no norm or bias is idle.

    Its weights are exact in both 16-bit dtypes.
    """
    config = tiny_config(model_type, **changes)
    model = auto.from_config(config, attn_implementation=attention).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() or tensor.dim() == 0:
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() == 1 or name.endswith("bias"):
            tensor += 0.3 * noise
        else:
            tensor.copy_(noise * (0.5 if "embed_tokens" in name else tensor.shape[-1] ** -0.5))
        tensor.copy_(tensor.bfloat16().half())
    return model


def packed(model, weights="int4", **settings):
    return hf_quant.quantize(model, HfQuantConfig(weights, **{"method": "nearest"} | settings))


def _modeling_file(model_type):
    config_file = CONFIG_MAPPING[model_type].__module__
    return import_module(config_file.replace("configuration_", "modeling_"))


def needs(model_type, name=None):
    """Skip the test unless Transformers has the type, and the type's file has this name."""
    if model_type not in CONFIG_MAPPING or (name and not hasattr(_modeling_file(model_type), name)):
        pytest.skip("not in this version of Transformers")
    return model_type


_packed_models = {}


def packed_model(model_type="llama", attention=None, **changes):
    """A new lively int4 model, which has not run yet."""
    key = repr((model_type, attention, changes))
    if key not in _packed_models:
        _packed_models[key] = packed(lively_model(model_type, attention=attention, **changes))
    return copy.deepcopy(_packed_models[key])


def unfused_copy(model):
    return unfused(copy.deepcopy(model))


def cast(model, dtype):
    """A copy as `from_pretrained` would give it, which leaves rotary frequencies in float32."""
    other = copy.deepcopy(model).to(dtype)
    for name, buffer in model.named_buffers():
        if "inv_freq" in name:
            owner, _, attribute = name.rpartition(".")
            setattr(other.get_submodule(owner), attribute, buffer.clone())
    return other


def force_token(tokens, scores):
    wanted = 20 + (7 * tokens.shape[1] + 13 * torch.arange(len(scores))) % 80
    return torch.full_like(scores, -torch.inf).scatter(1, wanted[:, None], 0.0)


def generate(model, prompt=PROMPT, steps=4, **options):
    """`generate`, for a fixed number of steps, with its logits and its cache."""
    defaults = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "use_cache": True}
    if options.get("attention_mask") is None:
        options["attention_mask"] = torch.ones_like(prompt)
    return model.generate(
        input_ids=prompt,
        max_new_tokens=steps,
        output_logits=True,
        return_dict_in_generate=True,
        **defaults | options,
    )


def step_logits(model, prompt=PROMPT, steps=4, **options):
    """The logits [steps, batch, vocabulary] of a generation in which all models write the same."""
    out = generate(model, prompt, steps, logits_processor=[force_token], **options)
    return torch.stack(out.logits)


def step_errors(actual, expected):
    return torch.tensor([relative_error(*pair) for pair in zip(actual, expected, strict=True)])


def assert_same_steps(actual, expected):
    assert actual.dtype == expected.dtype
    assert step_errors(actual, expected).max() < FLOAT32_ROUNDING


def assert_generates_as_unfused(model, **options):
    expected = step_logits(unfused_copy(model), **options)  # first, as dynamic RoPE keeps a state
    assert_same_steps(step_logits(model, **options), expected)
