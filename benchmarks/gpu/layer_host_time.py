"""The host's time and launches for one decoder layer and token, on a stand-in driver.

    python benchmarks/gpu/layer_host_time.py

Needs a C compiler, and no GPU. A layer's time is the difference between the forward passes of a
deep model and a shallow one, so it includes the cache and the check that nothing has changed. The
models are so narrow that the float one's time is Python and PyTorch's dispatch. No Triton kernel
runs, and neither side pays for NVIDIA's driver.
"""

import copy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import checkout  # noqa: F401
import torch
import triton

from support import stand_in_driver

SHALLOW, DEEP, TOKENS, TURNS = 2, 34, 12, 15
# Each is a model type, the config's `fused` or None for a float model, and the cache.
ENTRANTS = [
    ("llama", None, "growing"),
    ("llama", False, "growing"),
    ("llama", True, "growing"),
    ("llama", True, "static"),
    ("llama", True, "quantized"),
    ("qwen3_moe", None, "growing"),
    ("qwen3_moe", True, "growing"),
]


def narrow_model(model_type: str, fused: bool | None, layers: int) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    from hf_quant import HfQuantConfig, quantize

    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 64)
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16}
    if model_type == "qwen3_moe":
        sizes |= {"moe_intermediate_size": 64, "num_experts": 16, "num_experts_per_tok": 8}
    config = AutoConfig.for_model(model_type, num_hidden_layers=1, **sizes)
    # On a CPU, float32 has the cheapest dispatch, which makes it the harder one to beat.
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    if fused is not None:
        quantize(model.bfloat16(), HfQuantConfig(fused=fused))  # the search needs kernels that run
        for module in model.modules():
            if hasattr(module, "backend"):
                module.backend = "triton"
    for index in range(1, layers):
        layer = copy.deepcopy(model.model.layers[0], {id(model.config): model.config})
        layer.self_attn.layer_idx = index
        model.model.layers.append(layer)
    model.config.num_hidden_layers = layers
    return model


def decoder(model: Any, kind: str) -> Callable[[], tuple[float, float]]:
    """A function that decodes some tokens, and gives the microseconds and launches of one."""
    from transformers import DynamicCache, StaticCache

    from hf_quant import QuantizedCache, host

    token = torch.zeros(1, 1, dtype=torch.int64)
    make_cache = {
        "growing": lambda: DynamicCache(config=model.config),
        "static": lambda: StaticCache(model.config, 2 * TOKENS),
        "quantized": lambda: QuantizedCache(model.config, "int8", backend="triton"),
    }[kind]

    def run() -> tuple[float, float]:
        cache = {host.cache_argument(model): make_cache()}
        model(token, **cache)
        launches, start = stand_in_driver.launches(), time.perf_counter()
        for _ in range(TOKENS):
            model(token, **cache)
        seconds = time.perf_counter() - start
        return 1e6 * seconds / TOKENS, (stand_in_driver.launches() - launches) / TOKENS

    return run


def measure() -> None:
    stand_in_driver.activate()
    torch.set_num_threads(1)
    runs = {
        (model_type, fused, cache): [
            decoder(narrow_model(model_type, fused, layers), cache) for layers in (SHALLOW, DEEP)
        ]
        for model_type, fused, cache in ENTRANTS
    }
    samples: dict[Any, list[list[float]]] = {entrant: [] for entrant in runs}
    for _ in range(TURNS + 1):  # the entrants take turns, so that a drift affects them alike
        for entrant, (shallow, deep) in runs.items():
            pairs = zip(shallow(), deep(), strict=True)
            samples[entrant].append([(more - less) / (DEEP - SHALLOW) for less, more in pairs])
    print(f"torch {torch.__version__}, Triton {triton.__version__}; the median of {TURNS} turns")
    floats = {}
    for (model_type, fused, cache), (_compiling, *turns) in samples.items():
        microseconds, launches = map(statistics.median, zip(*turns, strict=True))
        share = microseconds / floats.setdefault(model_type, microseconds)
        name = f"{model_type}, {'float' if fused is None else f'int4, {fused=}'}, {cache} cache"
        print(f"{name:46}{microseconds:6.1f} us{share:6.2f} of float{launches:3g} Triton launches")


def main() -> int:
    if sys.argv[1:] == ["--child"]:
        # No kernel runs, so a fused layer cannot agree with the model's own code.
        with mock.patch("hf_quant.fusion.fused_layers.require_agreement"), torch.no_grad():
            measure()
        return 0
    with tempfile.TemporaryDirectory() as folder:
        environment = stand_in_driver.environment_with_driver(Path(folder))
        return subprocess.run([sys.executable, __file__, "--child"], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
