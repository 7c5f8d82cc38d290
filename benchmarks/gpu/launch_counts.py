"""The launches and waits of quantizing on a GPU, counted on a simulated one.

    python benchmarks/gpu/launch_counts.py

Needs pytest, and no GPU. A launch is a Triton kernel, a copy, or a PyTorch operator that is neither
a view nor an allocation. On a GPU a few operators, such as a sort, start several kernels.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import

import checkout  # noqa: F401
import pytest
import torch

from hf_quant.config.recipe import make_recipe
from hf_quant.methods import quantize_weight, require_finite
from hf_quant.methods.calibrated import Moments, calibrate_weight
from hf_quant_kernels.choose import forget_choices
from support.simulated_devices import SimulatedDevices, simulated_devices
from support.simulated_triton import interpret_launches, use_references


def count_search(gpu: SimulatedDevices, weights: str, shape: tuple[int, ...]) -> None:
    recipe, weight = make_recipe(weights), torch.randn(shape, device="cuda").bfloat16()
    del gpu.launches[:], gpu.waits[:]
    require_finite("weight", weight)
    quantize_weight("weight", weight, recipe.layout(shape, weight.dtype), recipe)
    print(f"search, {weights} {shape}: {len(gpu.launches)} launches, {len(gpu.waits)} waits")


def calibration_launches(gpu: SimulatedDevices, shape: tuple[int, ...], **settings: int) -> int:
    recipe, weight = make_recipe("int4", **settings), torch.randn(shape, device="cuda")
    searched = quantize_weight("weight", weight, recipe.layout(shape, weight.dtype), recipe)
    x = torch.randn(shape[0] if len(shape) == 3 else 1, 2048, shape[-1], device="cuda")
    moments = Moments(x.mT @ x, x.new_full((len(x),), 2048))
    del gpu.launches[:]
    calibrate_weight(weight, searched, recipe, lambda _: moments)
    return len(gpu.launches)


def main() -> None:
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch, simulated_devices(patch) as gpu:
        interpret_launches(patch, gpu)
        for weights in ("int4", "fp6_e3m2", "mxfp4"):
            for shape in ((32, 256), (8, 32, 256)):
                count_search(gpu, weights, shape)
        use_references(patch, gpu, ["fit_grids", "round_columns"])
        patch.setattr("hf_quant.methods.whole_stack.can_search", lambda *_: False)
        forget_choices()
        for stack, settings in (((), {}), ((), {"group_size": 64}), ((4,), {})):
            narrow, wide = (
                calibration_launches(gpu, (*stack, 32, columns), **settings)
                for columns in (256, 512)
            )
            name = f"int4 {settings or 'default'}, {'experts' if stack else 'a matrix'}"
            print(f"calibration, {name}: {(wide - narrow) / 256:.1f} launches a column")


if __name__ == "__main__":
    main()
