"""Whole models with random weights: against their float twins, compiled, and across devices."""

import copy
import importlib.util
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gpu.shapes import REAL_SHAPES, real_config
from gpu.steps import Machine, Result, Skip, Step, captured, require_close
from hf_quant import HfQuantConfig, quantize, report

LIMIT = 1e-4  # float32 logits after two layers
BFLOAT16_LIMIT = 2**-5  # each of a model's steps rounds to 2**-9, here and in the twin


def model_steps(machine: Machine) -> Iterator[Step]:
    for name in list(REAL_SHAPES)[: 1 if machine.tiny else None]:
        for cache in [None] if machine.tiny else [None, "static"]:
            yield f"model {name} from_pretrained, generate {cache or 'eager'}", loaded, name, cache
    for kind in ["qwen3_moe"] if machine.tiny else ["llama", "qwen3_moe"]:
        yield f"model {kind} twin", twin, kind
        yield f"model {kind} torch.compile", compiled, kind
        yield f"model {kind} CUDA graph", graphed, kind
        yield f"model {kind} device map", mapped, kind
        if not machine.tiny:
            yield f"model {kind} is not fused", unfused, kind
            yield f"model {kind} calibrated", calibrated, kind
            yield f"model {kind} LoRA", lora, kind


def float_model(machine: Machine, kind: str) -> Any:
    width = 16 if machine.tiny else 512
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    config = AutoConfig.for_model(
        kind,
        vocab_size=64,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=1 if machine.tiny else 2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=width // 2,
        **settings if kind == "qwen3_moe" else {},
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def quantized(machine: Machine, kind: str) -> Any:
    model = float_model(machine, kind).to(machine.device)
    return on_triton(quantize(model, HfQuantConfig("int4", backend="triton")))


def twin_of(model: Any) -> Any:
    floats = copy.deepcopy(model)
    floats.dequantize()
    return floats


def on_triton(model: Any) -> Any:
    backends = {entry.backend for entry in report(model).entries} - {None}
    if backends != {"triton"}:
        raise AssertionError(f"the model runs on {backends}")
    return model


def tokens(machine: Machine, count: int) -> torch.Tensor:
    return torch.randint(64, (1, count), device=machine.device)


@torch.no_grad()
def loaded(machine: Machine, name: str, cache: str | None) -> Result:
    """One layer of a real model is quantized as it loads, and each generated token's logits are
    compared with the twin's. In bfloat16 a near tie can send a token to another expert, so the
    median over the tokens is judged."""
    with machine.device:
        config = real_config(name, 1, machine.tiny, vocab_size=1024)
        source = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        source.save_pretrained(folder)
        backend = "triton" if machine.tiny else "auto"
        model = AutoModelForCausalLM.from_pretrained(
            folder,
            quantization_config=HfQuantConfig(backend=backend),
            device_map=machine.device,
            use_kernels=False,  # they would come from the Hub
        )
    floats, new = twin_of(on_triton(model)), 2 if machine.tiny else 12
    written = model.generate(
        tokens(machine, 9),
        max_new_tokens=new,
        do_sample=False,
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    actual, expected = torch.cat(written.logits), floats(written.sequences).logits[0, -new - 1 : -1]
    errors = (actual - expected).norm(dim=1) / expected.float().norm(dim=1)
    typical = errors.argsort()[new // 2]
    if not actual.isfinite().all():
        raise AssertionError("some logits are not finite")
    return {
        "error": require_close(actual[typical], expected[typical], BFLOAT16_LIMIT),
        "largest_error": float(errors.max()),
        "same_tokens": f"{int((actual.argmax(1) == expected.argmax(1)).sum())} of {new}",
    }


@torch.no_grad()
def unfused(machine: Machine, kind: str) -> Result:
    """Fusion is on by default and has no GPU kernels. It must step aside, and the report say so."""
    machine.require_gpus()
    source = float_model(machine, kind).to(machine.device, torch.bfloat16)
    default = on_triton(quantize(copy.deepcopy(source), HfQuantConfig()))
    plain = quantize(source, HfQuantConfig(fused=False))
    entries = report(default).fusion
    if not entries or any(entry.backend or not entry.reason for entry in entries):
        raise AssertionError(f"the report says {entries}")
    prompts = torch.randint(3, 64, (3, 9), device=machine.device)
    mask = (torch.arange(9) >= torch.arange(3)[:, None]).to(prompts)  # padded on the left
    settings = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    for rows, beams in ((1, 1), (3, 1), (3, 2)):
        written = (
            each.generate(prompts[:rows], attention_mask=mask[:rows], num_beams=beams, **settings)
            for each in (default, plain)
        )
        require_close(*(torch.cat(each.logits) for each in written), 0)
    return {"reasons": sorted({entry.reason for entry in entries})}


@torch.no_grad()
def calibrated(machine: Machine, kind: str) -> Result:
    """On its own calibration data, the calibrated model must be nearer than the search's."""
    source = float_model(machine, kind).to(machine.device)
    x = torch.randint(64, (4, 128), device=machine.device)
    errors = {}
    for method, data in (("search", None), ("calibrated", [{"input_ids": x}])):
        model = quantize(copy.deepcopy(source), HfQuantConfig(method=method, dataset=data))
        errors[method] = require_close(on_triton(model)(x).logits, source(x).logits, 0.5)
    if not errors["calibrated"] < errors["search"]:
        raise AssertionError(f"calibration did not help: {errors}")
    return errors


def lora(machine: Machine, kind: str) -> Result:
    """An adapter on the quantized model gets the gradients that it gets on the twin."""
    if not importlib.util.find_spec("peft"):
        raise Skip("PEFT is not installed")
    from peft import LoraConfig, get_peft_model

    model, x, gradients = quantized(machine, kind), tokens(machine, 9), []
    for each in (twin_of(model), model):
        torch.manual_seed(0)
        settings = LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        get_peft_model(each, settings)(x, labels=x).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
        )
    return {"error": require_close(gradients[1], gradients[0], LIMIT)}


@torch.no_grad()
def twin(machine: Machine, kind: str) -> Result:
    model = quantized(machine, kind)
    floats = twin_of(model)
    inputs = [tokens(machine, count) for count in (1, 9)]
    return {"error": max(require_close(model(x).logits, floats(x).logits, LIMIT) for x in inputs)}


@torch.no_grad()
def compiled(machine: Machine, kind: str) -> Result:
    model, x = quantized(machine, kind), tokens(machine, 9)
    traced = torch.compile(
        model, fullgraph=True, backend="aot_eager" if machine.tiny else "inductor"
    )
    return {"error": require_close(traced(x, use_cache=False).logits, model(x).logits, LIMIT)}


@torch.no_grad()
def graphed(machine: Machine, kind: str) -> Result:
    """The feed-forward block, router included: it holds no mask that the host would read."""
    machine.require_gpus()
    model = quantized(machine, kind)
    block = model.model.layers[0].mlp
    x = torch.randn(1, 1, model.config.hidden_size, device=machine.device)
    graph, result = captured(lambda: block(x))
    x.normal_()
    graph.replay()
    return {"error": require_close(result, block(x), 0)}


@torch.no_grad()
def mapped(machine: Machine, kind: str) -> Result:
    """The last layer is offloaded: to the CPU beside a GPU, and to disk without one."""
    source, x = float_model(machine, kind), tokens(machine, 9)
    here, away = (0, "cpu") if machine.device.type == "cuda" else ("cpu", "disk")
    last = source.config.num_hidden_layers - 1
    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], here
    )
    places |= {f"model.layers.{i}": away if i == last else here for i in range(last + 1)}
    with tempfile.TemporaryDirectory() as folder:
        quantize(source, HfQuantConfig("int4", backend="torch")).save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(
            folder,
            quantization_config=HfQuantConfig(backend="triton"),
            device_map=places,
            use_kernels=False,
            offload_folder=f"{folder}/offload",
        )
        return {"error": require_close(model(x).logits, source(x.cpu()).logits, LIMIT)}
