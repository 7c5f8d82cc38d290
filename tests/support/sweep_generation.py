"""The sweep's check of fused generation: any type must generate as it does with `fused=False`."""

import copy
import warnings

import torch

import hf_quant
from hf_quant.fusion.cache import GrowingLayer
from support.fusion import (
    CACHE,
    LEFT_PADDED,
    PROMPT,
    force_token,
    generate,
    lively_model,
    native_calls,
    packed,
    step_errors,
    unfused_copy,
)
from support.tiny_configs import tiny_config

WINDOW, STEPS = 6, 4  # a generation ends at position 9
WINDOWS = ("sliding_window", "attention_chunk_size")
# What a part of the report runs in the native library.
CALL_OF_PART = {
    "layers": "layers",
    "MLP": "mlp",
    "MoE block": "moe",
    "attention and cache": "attention",
    "head": "head",
}
TIER_OF_CALL = {"layers": 3, "mlp": 2, "moe": 2, "attention": 1, "cache": 1, "head": 1}


def short_windows(config):
    """The settings that let a short generation outrun each window of a config."""
    changes = {name: WINDOW for name in WINDOWS if type(vars(config).get(name)) is int}
    if (text := vars(config).get("text_config")) and (inner := short_windows(text)):
        changes["text_config"] = copy.deepcopy(text)
        vars(changes["text_config"]).update(inner)
    return changes


class CannotGenerate(Exception):
    """The float model itself does not generate text."""


def both_generations(model):
    """The logits of a padded batch and of one row, and the row's cache.

    The row may need no mask, unlike the batch.
    """
    options = {"steps": STEPS, "logits_processor": [force_token]}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    batch = generate(model, attention_mask=LEFT_PADDED, **options)
    row = generate(model, PROMPT[:1], **options)
    return torch.cat([torch.stack(each.logits) for each in (batch, row)], 1), row.get(CACHE)


def check_generation(model_type, auto, attentions=("sdpa", "eager")):
    """Raise if anything is wrong. Returns what ran fused with each attention that the type has."""
    ran, failure = {}, None
    for attention in attentions:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "hf_quant is using")
            try:
                windows = short_windows(tiny_config(model_type))
                model = lively_model(model_type, auto, attention, **windows)
                if not both_generations(copy.deepcopy(model))[0].isfinite().all():
                    raise ArithmeticError("its logits are not finite")
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
            else:
                ran[attention] = _check(packed(model), attention)
    if not ran:
        raise CannotGenerate(failure)
    return ran


def tier_of(ran):
    return max(map(TIER_OF_CALL.get, ran), default=0)


def _check(model, attention):
    expected, _ = both_generations(unfused_copy(model))
    with native_calls() as calls:
        actual, cache = both_generations(model)
    error = step_errors(actual, expected).max()
    assert error < 1e-4, f"with {attention}, fused logits differ by {error:.2g}"
    entries = hf_quant.report(model).fusion
    reported = {CALL_OF_PART[entry.part] for entry in entries if entry.backend}
    assert set(calls) == reported, f"with {attention}, {set(calls)} ran, and {reported} is reported"
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    grows = any(isinstance(layer, GrowingLayer) and layer.span for layer in layers)
    return {*calls, *(["cache"] if grows else [])}
