"""The state that a model is put in while it is calibrated."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_kernels.tiling import row_slices

from .. import host


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Run the model for inference from a fixed seed, and leave its modes and the seed as found."""
    gpus = sorted({each.device.index for each in model.parameters() if each.is_cuda})
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(host.weights_as_saved(model))
        for kind in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            stack.enter_context(torch.autocast(kind, enabled=False))
        torch.default_generator.manual_seed(0)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(0)
        model.eval()
        yield


@contextlib.contextmanager
def quick_head(model: nn.Module) -> Iterator[None]:
    """Within this, a 16-bit output head on the CPU is multiplied in float32, a tile at a time."""

    def forward(head: nn.Linear, input: Tensor) -> Tensor:
        tiles = row_slices(len(head.weight), head.weight.shape[1], input.device)
        wide = input.float()
        out = torch.cat([wide @ head.weight[rows].float().T for rows in tiles], -1)
        return (out if head.bias is None else out + head.bias).to(input.dtype)

    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    with contextlib.ExitStack() as stack:
        if type(head) is nn.Linear and head.weight.is_cpu and head.weight.element_size() == 2:
            replacement = functools.partial(forward, head)
            stack.enter_context(host.replaced(head, host.innermost_forward(head), replacement))
        yield
