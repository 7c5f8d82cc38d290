"""Fused decoder layers: their kernels against the reference, and in CUDA graphs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from accelerate import dispatch_model
from transformers import DynamicCache, StaticCache

from gpu.layer_cases import LAYER_CASES, LayerCase, layer_of
from gpu.layer_runs import BOUNDS, layers_error, with_codes
from gpu.model_checks import LIMIT, quantized, tokens, twin_of
from gpu.steps import Machine, Result, Step, captured, fused_calls, require_close
from hf_quant import host
from hf_quant_kernels import Layout, PackedWeight
from hf_quant_kernels.blocks import CacheSpan, DecoderLayer, KeyValueBuffer, Positions, StaticSpan
from hf_quant_kernels.samples import Sampler

CACHED = 2500  # so many positions that a program takes more than one block of them


def layer_steps(machine: Machine) -> Iterator[Step]:
    if machine.tiny:
        return
    for kind in ("llama", "qwen3_moe"):
        yield f"fused {kind} CUDA graph", graphed, kind
        yield f"fused {kind} never waits", never_waits, kind
    yield "fused llama on two GPUs", spread
    for case in LAYER_CASES:
        yield f"fused {case}", compare, case


def _calm_weight(layout: Layout, make: Sampler) -> PackedWeight:
    """A random weight whose results have about the size of its inputs. All experts are alike, so
    that it does no harm if rounding sends a token to another."""
    weight = make.weight(replace(layout, experts=None))
    shift = round(float(weight.select_rows(slice(8)).decode().norm(dim=1).mean().log2()))
    if weight.column_scale is None:  # an MX format, whose scales are exponents
        weight.scales.sub_(shift)
    else:
        weight.column_scale.view(torch.float16).div_(2**shift)
    return weight.map(
        lambda part: part.expand(*layout.shape[:-2], *part.shape).contiguous(), layout
    )


def _cache(case: LayerCase, layer: DecoderLayer, make: Sampler) -> tuple[Any, int]:
    """A span, and the number of keys that its mask covers."""
    capacity = CACHED // case.batch
    buffer = KeyValueBuffer.empty(
        layer.buffer_kind(case.batch, case.dtype, torch.device("cpu")), capacity
    )
    keys, values = (each.copy_(make.normal(*each.shape)) for each in buffer[:2])
    if case.cache == "static":
        return StaticSpan(keys, values, torch.tensor(capacity // 2)), capacity
    span = CacheSpan(buffer, 3, capacity - 2)
    span = with_codes(span, 4, make.normal) if case.cache == "quantized" else span
    return span, span.length


def compare(machine: Machine, case: LayerCase) -> Result:
    """Two layers of a real model's shape, with random weights."""
    make, batch, count = Sampler(case.dtype, 0), case.batch, case.tokens
    layer = layer_of(case, lambda layout: _calm_weight(layout, make), make.normal)
    caches = [_cache(case, layer, make) for _ in range(2)]
    angles, positions = make.normal(1, count, layer.heads.size), []
    for _, length in caches:
        mask = None
        if case.mask is not None:
            mask = make.normal(batch, 1, count, length) > -1
            if case.mask.is_floating_point:
                mask = (~mask).to(case.mask) * torch.finfo(case.mask).min
        positions.append(Positions(angles.cos(), angles.sin(), mask, case.cache != "static"))
    x = make.normal(batch, count, layer.output.shape[0])
    error = layers_error((x, [layer] * 2, positions, [span for span, _ in caches]), machine.device)
    if not error <= BOUNDS[case.dtype]:
        raise AssertionError(f"relative error {error:.3g}, over {BOUNDS[case.dtype]:.3g}")
    return {"error": error}


def _after_a_prompt(model: Any, prompt: torch.Tensor, cache: Any) -> dict[str, Any]:
    named = {host.cache_argument(model): cache}
    model(prompt, **named)
    return named


@torch.no_grad()
def graphed(machine: Machine, kind: str) -> Result:
    """One captured step on a static cache, replayed for further tokens."""
    machine.require_gpus()
    model, text = quantized(machine, kind), tokens(machine, 12)
    expected = twin_of(model)(text).logits[0]
    cache = _after_a_prompt(model, text[:, :5], StaticCache(model.config, 80))
    token, position = text[:, 5:6].clone(), torch.tensor([[5]], device=machine.device)
    slots = torch.arange(80, device=machine.device).view(1, 1, 1, -1)

    def step() -> torch.Tensor:
        return model(token, attention_mask=slots <= position, position_ids=position, **cache).logits

    with fused_calls(least=2):
        graph, logits = captured(step)  # its plain call takes token 5
    errors = []
    for index in range(6, 12):
        token.copy_(text[:, index : index + 1])
        position += 1
        graph.replay()
        errors.append(require_close(logits[0, 0], expected[index], LIMIT))
    return {"error": max(errors)}


@torch.no_grad()
def never_waits(machine: Machine, kind: str) -> Result:
    """Once its kernels are checked, a step on the growing cache asks the GPU nothing."""
    machine.require_gpus()
    model, token = quantized(machine, kind), tokens(machine, 1)
    cache = _after_a_prompt(model, tokens(machine, 20), DynamicCache(config=model.config))
    model(token, **cache)
    layers, run = model.model.layers, model.model.layers.run

    def without_waits(*arguments: Any) -> torch.Tensor:
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with host.replaced(layers, "run", without_waits), fused_calls(least=1) as calls:
        model(token, **cache)
    return {"fused_calls": len(calls)}


@torch.no_grad()
def spread(machine: Machine) -> Result:
    """Each of two GPUs has one layer, so one of them is not the current one."""
    machine.require_gpus(2)
    model, text = quantized(machine, "llama"), tokens(machine, 9)
    expected = twin_of(model)(text).logits[:, -1:]
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1)
    model = dispatch_model(model, places, skip_keys=list(host.CACHE_NAMES))
    cache = _after_a_prompt(model, text[:, :-1], DynamicCache(config=model.config))
    with fused_calls(least=2):
        logits = model(text[:, -1:], **cache).logits
    return {"error": require_close(logits, expected, LIMIT)}
