"""The float weights that a model loaded by vLLM stands for.

Each layer is decoded by the scheme that vLLM chose for it, and with none of hf_quant's code.
"""

import torch

FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
FP6_E2M3 = tuple(
    (m / 8 if e == 0 else (1 + m / 8) * 2 ** (e - 1)) for e in range(4) for m in range(8)
)


def float_weights(model):
    """Every parameter, under the name that it would have in the float model."""
    found = dict(model.named_parameters())
    for key in [key for key in found if key.endswith("weight_scale")]:
        stem = key.removesuffix("_scale")
        parts = {
            each.removeprefix(stem): found.pop(each).data
            for each in list(found)
            if each.startswith(stem)
        }
        layer = model.get_submodule(key.rpartition(".")[0])
        found[stem] = _decode(layer, getattr(layer, "scheme", layer.quant_method), parts)
    return found


def _decode(layer, scheme, parts):
    scales, kind = parts["_scale"], type(scheme).__name__.lower()
    # vLLM leaves an unused float weight in an embedding of a family's own class.
    if "_packed" not in parts:  # There is a byte for each weight.
        return _scaled(parts[""].float(), scales.float())
    if "_global_scale" in parts:
        values = _scaled(_floats(parts["_packed"], 4, FP4), torch.ones(1))
        # Kernels take one such scale for all the matrices of a fused layer.
        shared = parts["_global_scale"].reshape(*values.shape[:-2], -1).amax(-1)[..., None, None]
        return _scaled(values, scales.float() * (1 / shared))
    if "mxfp" in kind:
        bits, magnitudes = (4, FP4) if "mxfp4" in kind else (6, FP6_E2M3)
        return _scaled(_floats(parts["_packed"], bits, magnitudes), 2.0 ** (scales.float() - 127))
    bits = scheme.num_bits
    codes = _codes(parts["_packed"], bits)[..., : getattr(layer, "input_size", None)]
    zeros = 1 << (bits - 1)
    if "_zero_point" in parts:
        zeros = _codes(parts["_zero_point"].mT, bits).mT[..., : codes.shape[-2], :]
        zeros = zeros.repeat_interleave(codes.shape[-1] // zeros.shape[-1], -1)
    return _scaled((codes - zeros).float(), scales.float())


def _codes(packed, bits):
    data = packed.contiguous().view(-1).view(torch.uint8).view(*packed.shape[:-1], -1).int()
    stream = ((data[..., None] >> torch.arange(8)) & 1).flatten(-2)
    stream = stream[..., : stream.shape[-1] // bits * bits]
    return (stream.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)


def _floats(packed, bits, magnitudes):
    table = torch.tensor(magnitudes)
    return torch.cat([table, -table])[_codes(packed, bits)]


def _scaled(values, scales):
    return values * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
