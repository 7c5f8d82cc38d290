"""Tiny random models of any architecture, and the comparisons that the plugin's tests share."""

import copy

import torch
from transformers import AutoModelForCausalLM

import hf_quant
from hf_quant import HfQuantConfig, fusion
from support.tiny_configs import tiny_config


def tiny_model(model_type="llama", auto=AutoModelForCausalLM, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    model = auto.from_config(tiny_config(model_type, **changes), dtype=dtype).eval()
    with torch.no_grad():
        # Some families start weights at zero, which would hide a fault behind them.
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(0, 0.02)
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def load(folder, config=None, auto=AutoModelForCausalLM, **options):
    """`from_pretrained`, quantizing if `config` is given as a format's name or as a config."""
    if config is not None:
        options["quantization_config"] = (
            HfQuantConfig(config) if isinstance(config, str) else config
        )
    return auto.from_pretrained(folder, **options)


def quantized(model, *arguments, **settings):
    return hf_quant.quantize(copy.deepcopy(model), HfQuantConfig(*arguments, **settings))


def twin(model):
    """The float model that holds a quantized model's decoded weights."""
    return copy.deepcopy(model).dequantize()


def unfused(model):
    """The same model, as `fused=False` would have made it.

    Two models give the very same bits only if the same parts of them are fused.
    """
    fusion.remove(model)
    return model


TOKENS = torch.tensor([[11, 47, 23, 90, 35, 64, 18], [72, 29, 53, 14, 81, 40, 99]])


def logits(model, tokens=TOKENS, **inputs):
    tokens = tokens.to(model.device if model.device.type != "meta" else "cpu")
    if model.config.is_encoder_decoder and "CausalLM" not in type(model).__name__:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad():
        return model(input_ids=tokens, **inputs)[0].cpu()


def packed_entries(model):
    return {entry.name: entry for entry in hf_quant.report(model).entries if entry.backend}


def same_tensors(first, second):
    return first.keys() == second.keys() and all(
        torch.equal(first[key], second[key]) for key in first
    )
