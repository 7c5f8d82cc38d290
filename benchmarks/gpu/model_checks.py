"""Whole models with random weights: against their float twins, compiled, and across devices."""

import copy
import tempfile
from typing import Any

import torch
from steps import Machine, Result, Steps, captured, require_close
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant import HfQuantConfig, quantize, report

LIMIT = 1e-4  # float32 logits after two layers


def model_steps(machine: Machine) -> Steps:
    for kind in ["qwen3_moe"] if machine.tiny else ["llama", "qwen3_moe"]:
        yield f"model {kind} twin", twin, kind
        yield f"model {kind} torch.compile", compiled, kind
        yield f"model {kind} CUDA graph", graphed, kind
        yield f"model {kind} device map", mapped, kind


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
    quantize(model, HfQuantConfig("int4", backend="triton"))
    backends = {entry.backend for entry in report(model).entries} - {None}
    if backends != {"triton"}:
        raise AssertionError(f"the model runs on {backends}")
    return model


def tokens(machine: Machine, count: int) -> torch.Tensor:
    return torch.randint(64, (1, count), device=machine.device)


@torch.no_grad()
def twin(machine: Machine, kind: str) -> Result:
    model = quantized(machine, kind)
    floats = copy.deepcopy(model)
    floats.dequantize()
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
            offload_folder=f"{folder}/offload",
        )
        return {"error": require_close(model(x).logits, source(x.cpu()).logits, LIMIT)}
