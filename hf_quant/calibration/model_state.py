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
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the model in eval mode, whatever modes of torch the caller is in, and restore its own.

    All of these modes belong to the calling thread. Calibration leaves the default dtype and the
    random seed alone, because they belong to the whole process: it names the dtype of each tensor
    that it makes, and draws from its own generators.
    """
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(host.weights_as_saved(model))
        for kind in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            stack.enter_context(torch.autocast(kind, enabled=False))
        model.eval()
        yield


@contextlib.contextmanager
def quick_head(model: nn.Module) -> Iterator[None]:
    """Multiply a 16-bit output head in float32, a tile at a time, which is far quicker on CPUs."""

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
