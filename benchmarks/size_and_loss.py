"""The size and the loss of the very models that `speed.py` times, measured alike for every tool."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from rival_models import read_gguf
from torch import Tensor, nn

from hf_quant import HfQuantConfig
from hf_quant_cli import evaluation
from hf_quant_cli.text_windows import cut_windows

WINDOW, WINDOWS = 512, 8


def stored_bytes(tensor: Any) -> int:
    """Of a plain tensor, or of the plain tensors within another tool's tensor subclass."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.nbytes
    return sum(stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])


def mebibytes(model: Any) -> float:
    """Of all the model's weights, with their scales. A tied head counts once."""
    state = model.state_dict()
    if model.config.tie_word_embeddings:
        state = {key: each for key, each in state.items() if not key.startswith("lm_head.")}
    return sum(stored_bytes(each) for each in state.values() if isinstance(each, Tensor)) / 2**20


def first_windows(name: str, text: Path, count: int = WINDOWS) -> list[Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return cut_windows(tokenizer, [text.read_text(encoding="utf-8-sig")], WINDOW, count * WINDOW)


class Loss:
    """The KL from the original on some windows of text, with a rival's weights in float32."""

    def __init__(self, name: str, windows: list[Tensor]) -> None:
        self._name, self._windows = name, windows
        original = self._original()
        self._expected = [evaluation.log_probabilities(original, each) for each in self._windows]

    def _original(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self._name, dtype=torch.float32)

    def of_float32(self, model: Any) -> float:
        return evaluation.compare(self._expected, model, self._windows).kl

    @torch.no_grad()
    def of_model(self, model: Any) -> float:
        config = getattr(model.config, "quantization_config", None)
        if config is None:
            return 0.0
        if isinstance(config, HfQuantConfig):
            return self.of_float32(copy.deepcopy(model).to(torch.float32))
        # Each peer has its own storage, but a layer's output for the identity is its weight.
        decoded = self._original()
        for name, layer in decoded.named_modules():
            if isinstance(layer, nn.Linear) and layer is not decoded.lm_head:
                assert layer.bias is None
                identity = torch.eye(layer.in_features, dtype=torch.bfloat16)
                layer.weight.copy_(model.get_submodule(name)(identity).T)
        return self.of_float32(decoded)

    @torch.no_grad()
    def of_gguf(self, path: Path) -> float:
        decoded = self._original()
        read_gguf(decoded, path, with_embedding=True)
        return self.of_float32(decoded)
