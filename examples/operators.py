"""The operators on plain tensors: microscaling, and an int8 product for three experts."""

import torch

from hf_quant import ops


def error(actual: torch.Tensor, expected: torch.Tensor) -> str:
    return f"{(actual - expected).norm() / expected.norm():.1%}"


def to_int8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = rows.abs().amax(1, keepdim=True) / 127
    return ops.quantize_symmetric(rows, torch.int8, 0, scale), scale[:, 0]


torch.manual_seed(0)
x, experts = torch.randn(10, 64), torch.randn(3, 32, 64)
print("MXFP6 error:", error(ops.quant_dequant_mxfp6(x, "fp6_e2m3"), x))
print("MXFP4 error:", error(ops.quant_dequant_mxfp4(x), x))

counts = [4, 0, 6]  # the rows of x that go to each expert
tokens, token_scale = to_int8(x)
codes, scale = to_int8(experts.flatten(0, 1))
y = ops.quant_gmm_v2(
    tokens,
    codes.view_as(experts).mT,
    scale.view(3, 32),
    per_token_scale=token_scale,
    group_list=torch.tensor(counts),
)
exact = torch.cat([rows @ each.T for rows, each in zip(x.split(counts), experts, strict=True)])
print("int8 grouped product error:", error(y, exact))
