"""A float32 model that holds another tool's quantized values, in the matrices that we quantize."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rivals
import torch
import transformers
from torch import Tensor

from hf_quant import HfQuantConfig
from hf_quant.plan import make_plan

GGUF = ("Q4_K", "Q4_K+imatrix")
NAMES = (*rivals.METHODS, *GGUF, "AutoRound")
# AutoRound's defaults are 200 steps on batches of 8 x 2,048 tokens, which takes a CPU many hours.
AUTOROUND = {"group_size": 32, "sym": False, "iters": 200, "batch_size": 2, "seqlen": 256}
AUTOROUND_SAMPLES = 128
CALIBRATION_START = 400_000  # the character of the text at which a rival's data starts
# The tensors of a GGUF file that make up each of a layer's weights, by the end of its name.
GGUF_TENSORS = {
    "q_proj.weight": ["attn_q"],
    "k_proj.weight": ["attn_k"],
    "v_proj.weight": ["attn_v"],
    "o_proj.weight": ["attn_output"],
    "gate_proj.weight": ["ffn_gate"],
    "up_proj.weight": ["ffn_up"],
    "down_proj.weight": ["ffn_down"],
    "experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    "experts.down_proj": ["ffn_down_exps"],
}


@torch.no_grad()
def quantized(name: str, setting: str, text: Path, gguf: Path) -> tuple[Any, dict[str, float]]:
    """The model, and its bits a weight and the seconds that quantizing took, where known."""
    method, _, bits = setting.partition(":")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if method in GGUF:
        return model, {"bits": read_gguf(model, gguf / f"{Path(name).name}-{method}.gguf")}
    start = time.perf_counter()
    if method == "AutoRound":
        size = _run_autoround(model, int(bits), text)
    else:
        size = _apply_to_matrices(model, method, int(bits))
    return model, {"bits": size, "seconds": time.perf_counter() - start}


def _weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Each weight that we quantize, as a view [rows, columns] or [experts, rows, columns]."""
    plan = make_plan(model, HfQuantConfig())
    for name in plan.layouts:
        yield name, plan.sites[name].orientation.to_matrices(model.get_parameter(name))


def _apply_to_matrices(model: Any, method: str, bits: int) -> float:
    columns, weights = 0, 0
    for _, matrices in _weights(model):
        for matrix in matrices if matrices.dim() == 3 else [matrices]:
            matrix.copy_(rivals.METHODS[method](matrix.contiguous(), bits))
            columns, weights = columns + matrix.shape[1], weights + matrix.numel()
    # Each keeps 32 bits for a group, and SINQ 16 more for a column.
    return bits + 32 / rivals.GROUP + (16 * columns / weights if method == "SINQ" else 0)


def read_gguf(model: Any, path: Path, with_embedding: bool = False) -> float:
    """Put a file's values into a model. Returns the bits a weight, without the embedding's."""
    import gguf

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    if with_embedding:
        embedding = tensors["token_embd.weight"]
        values = torch.from_numpy(gguf.dequantize(embedding.data, embedding.tensor_type))
        model.get_input_embeddings().weight.copy_(values)
    stored_bytes, weights = 0, 0
    for name, matrices in _weights(model):
        _, _, layer, *_, module, attribute = name.split(".")
        kinds = GGUF_TENSORS[f"{module}.{attribute}"]
        stored = [tensors[f"blk.{layer}.{kind}.weight"] for kind in kinds]
        pieces = (gguf.dequantize(each.data, each.tensor_type) for each in stored)
        values = torch.cat([torch.from_numpy(piece) for piece in pieces], -2)
        if module in ("q_proj", "k_proj"):  # llama.cpp interleaves the two halves of each head
            half = model.config.hidden_size // model.config.num_attention_heads // 2
            values = values.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
        if not (values - matrices).norm() < 0.2 * matrices.norm():
            raise ValueError(f"{path} does not hold {name} in the order that was assumed.")
        matrices.copy_(values)
        stored_bytes += sum(each.n_bytes for each in stored)
        weights += values.numel()
    return 8 * int(stored_bytes) / weights


@torch.enable_grad()
def _run_autoround(model: Any, bits: int, text: Path) -> float:
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    later = text.read_text(encoding="utf-8-sig")[CALIBRATION_START:]
    ids = tokenizer(later, return_tensors="pt", verbose=False).input_ids
    samples = list(ids.split(AUTOROUND["seqlen"], 1))[:AUTOROUND_SAMPLES]
    options = {"device_map": "cpu", "amp": False, "low_cpu_mem_usage": False}
    AutoRound(
        model, tokenizer, bits=bits, dataset=samples, nsamples=len(samples), **AUTOROUND, **options
    ).quantize()
    return bits + (16 + bits) / AUTOROUND["group_size"]  # a float16 scale and a whole zero
