"""vLLM's own config, model classes, choice of kernels and weight loader, run without a GPU.

No kernel runs, and neither does the repacking that vLLM does for one after loading. These stand in
for what a machine with only the CPU build of torch lacks:

- While vLLM picks a quantized layer's scheme and kernel, its platform says that it is an NVIDIA GPU
  of compute capability 8.0.
- vLLM's check for triton-cpu passes while the config is made.
- Three operators are declared, with no body: two without which torchvision does not import, and
  one that CLIP's activation looks up.
- Model classes are inspected in this process, where those operators exist.
"""

import contextlib
import functools
import os
import tempfile
from unittest import mock

import torch

SCRATCH = tempfile.TemporaryDirectory()
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CACHE_ROOT=SCRATCH.name,
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_NO_USAGE_STATS="1",
)
try:
    import torchvision  # noqa: F401
except RuntimeError:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
torch.library.define("_C::gelu_quick", "(Tensor(a!) out, Tensor x) -> ()")

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype

CAPABILITY = DeviceCapability(8, 0)


def load(folder):
    """vLLM's model for a checkpoint, with its weights as the loader leaves them."""
    with (
        mock.patch("vllm.triton_utils.HAS_TRITON", True),
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run()),
    ):
        config = EngineArgs(
            model=str(folder),
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=64,
            enable_prefix_caching=False,
        ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        distributed.destroy_model_parallel()  # Which groups there are depends on the model.
        distributed.init_distributed_environment(1, 0, f"file://{SCRATCH.name}/rank", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        with _choosing_as_on_a_gpu(), _marking_unset_memory():
            model = initialize_model(config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


@contextlib.contextmanager
def _choosing_as_on_a_gpu():
    platform = type(current_platform)

    def posing(function):
        @functools.wraps(function)
        def call(*arguments, **keywords):
            with (
                mock.patch.object(platform, "_enum", PlatformEnum.CUDA),
                mock.patch.object(platform, "get_device_capability", lambda *_, **__: CAPABILITY),
            ):
                return function(*arguments, **keywords)

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (compressed_tensors.CompressedTensorsConfig, "get_quant_method"),
            (compressed_tensors.CompressedTensorsLinearMethod, "create_weights"),
        ):
            stack.enter_context(mock.patch.object(owner, name, posing(getattr(owner, name))))
        yield


@contextlib.contextmanager
def _marking_unset_memory():
    """`torch.empty` gives NaN here, so a weight that is never loaded cannot compare equal."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
