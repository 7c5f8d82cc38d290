"""Tiny checkpoints laid out as large models are published: in FP8, MXFP4 and NVFP4.

Each builder takes a float checkpoint's config and tensors, as `read_checkpoint` gives them, and
writes `folder`. It returns each quantized weight in float32, under its float key and in its float
shape. The arithmetic here is independent of the readers'.
"""

import re

import torch
from torch.nn.functional import pad

from support.converted import read_checkpoint, write_checkpoint
from support.tiny import saved, tiny_model

PROJECTIONS = r"(proj|proj_with_mqa|\.w\d)(\.weight)?$"
STACKS = r"experts\.(gate_up|down)_proj$"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def float_checkpoint(folder, model_type="llama", **sizes):
    """The config and tensors of a tiny model, as Transformers saves it."""
    return read_checkpoint(saved(tiny_model(model_type, **sizes), folder))


def fp8_blocks(weight, block=(128, 128), scale_dtype=torch.float32, dtype=torch.float8_e4m3fn):
    """The codes, the scales and the decoded weight. Blocks at the edges may be ragged.

    With uint8 or float8_e8m0fnu as `scale_dtype`, scales are powers of two.
    """
    rows, columns = weight.shape[-2:]
    padded = pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
    tiles = padded.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0]))
    # The spread makes neighbouring scales differ, so that taking the wrong one shows.
    scales = tiles.abs().amax((-3, -1)).clamp(min=1e-6) / torch.finfo(dtype).max
    scales *= torch.empty_like(scales).uniform_(1.01, 8)
    if scale_dtype.itemsize == 1:
        exponents = scales.log2().ceil()
        scales, stored = exponents.exp2(), (exponents + 127).to(torch.uint8).view(scale_dtype)
    else:
        stored = scales.to(scale_dtype)
        scales = stored.float()
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    spread = spread[..., :rows, :columns]
    codes = (weight / spread).to(dtype)
    return codes, stored, codes.float() * spread


def _fp4(weight, scales, size):
    spread = scales.repeat_interleave(size, -1)
    codes = ((weight / spread)[..., None] - FP4).abs().argmin(-1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), FP4[codes] * spread


def _largest(weight, size):
    return weight.float().unflatten(-1, (-1, size)).abs().amax(-1).clamp(min=1e-6)


def mxfp4_blocks(weight):
    """Two codes a byte, the E8M0 bytes, and the decoded weight."""
    exponents = (_largest(weight, 32) / 6).log2().ceil()
    packed, decoded = _fp4(weight, exponents.exp2(), 32)
    return packed, (exponents + 127).to(torch.uint8), decoded


def nvfp4_blocks(weight):
    """Two codes a byte, the E4M3 scales, the factor for them all, and the decoded weight."""
    largest = _largest(weight, 16)
    factor = largest.max() / (6 * 448)
    scales = (largest / 6 / factor).clamp(2**-6, 448).to(torch.float8_e4m3fn)
    packed, decoded = _fp4(weight, scales.float() * factor, 16)
    return packed, scales, factor, decoded


def publish(folder, config, tensors, settings, layers, store):
    """`store(key, weight)` gives the stored tensors and the decoded weight of each of `layers`."""
    torch.manual_seed(0)
    stored, decoded = {}, {}
    for key, tensor in tensors.items():
        if re.search(layers, key) and tensor.dim() > 1:
            parts, decoded[key] = store(key, tensor)
            stored |= parts
        else:
            stored[key] = tensor
    write_checkpoint(folder, config | {"quantization_config": settings}, stored)
    return decoded


def beside(key, part):
    """The key of a weight's other tensor: after its module's name, or after a stack's key."""
    return f"{key.removesuffix('weight')}{part}" if key.endswith(".weight") else f"{key}_{part}"


def write_fp8(folder, config, tensors, block=(128, 128), layers=PROJECTIONS, **options):
    """DeepSeek's and Qwen's layout. With `block=None`, a matrix has one scale, as its inputs do."""

    def store(key, weight):
        codes, scales, decoded = fp8_blocks(weight, block or weight.shape[-2:], **options)
        if block:
            return {key: codes, f"{key}_scale_inv": scales}, decoded
        parts = {f"{key}_scale": scales[..., 0, 0], beside(key, "input_scale"): torch.tensor(0.1)}
        return {key: codes, **parts}, decoded

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic" if block else "static"}
    settings |= {"weight_block_size": list(block)} if block else {}
    return publish(folder, config, tensors, settings, layers, store)


def write_mxfp4(folder, config, tensors):
    """GPT-OSS's layout, for its stacks of experts."""

    def store(key, weight):
        packed, scales, decoded = mxfp4_blocks(weight.mT)
        return {
            f"{key}_blocks": packed.unflatten(-1, (-1, 16)),
            f"{key}_scales": scales,
        }, decoded.mT

    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": floats}
    return publish(folder, config, tensors, settings, STACKS, store)


def modelopt_nvfp4(key, weight):
    """ModelOpt's tensors for one weight, and the decoded weight. It keeps stacks transposed."""
    packed, scales, factor, decoded = nvfp4_blocks(weight if weight.dim() == 2 else weight.mT)
    if weight.dim() == 3:
        packed, scales, decoded = packed.mT, scales.mT, decoded.mT
    parts = {"weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.tensor(0.1)}
    return {key: packed, **{beside(key, part): each for part, each in parts.items()}}, decoded


def write_nvfp4(folder, config, tensors, layers=PROJECTIONS):
    """ModelOpt's layout, with an FP8 cache."""
    scales = {
        beside(key, f"{match[1]}_scale"): torch.tensor(1.0)
        for key in tensors
        if (match := re.search(r"\.([kv])_proj\.weight$", key))
    }
    floats = [key for key in tensors if tensors[key].dim() > 1 and not re.search(layers, key)]
    settings = {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
        "ignore": [key.removesuffix(".weight") for key in floats],
    }
    return publish(folder, config, tensors | scales, settings, layers, modelopt_nvfp4)
