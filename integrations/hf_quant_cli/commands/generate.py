"""`hf-quant generate`."""

from argparse import Namespace
from typing import Any

from transformers import TextStreamer

from hf_quant import host
from hf_quant.config import LOAD_ONLY

from ..model_ref import Source
from ..settings import quantizing_flags, read_config


def run(arguments: Namespace) -> None:
    config = read_config(arguments)
    source = Source(arguments.model, arguments)
    is_quantized = source.quantization or quantizing_flags(arguments)
    if not is_quantized and (given := [name for name in LOAD_ONLY if name in arguments]):
        raise ValueError(f"--{given[0]} is for a quantized model, and {source.name} is float.")
    tokenizer = source.tokenizer()
    prompt = _encode(tokenizer, arguments.prompt, is_chat=not arguments.no_chat_template)
    model = source.load(config if is_quantized else None, device_map="auto")
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise ValueError(f"{type(model).__name__} does not generate from text.")
    model.generate(
        **{name: value.to(host.execution_device(model)) for name, value in prompt.items()},
        max_new_tokens=_room(model, prompt["input_ids"].numel(), arguments.max_new_tokens),
        do_sample=False,
        num_beams=1,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )


def _encode(tokenizer: Any, text: str, is_chat: bool) -> dict[str, Any]:
    if not text.strip():
        raise ValueError("The prompt is empty.")
    if is_chat and tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        tokens = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        tokens = tokenizer(text, return_tensors="pt", verbose=False)
    return {name: tokens[name] for name in ("input_ids", "attention_mask") if name in tokens}


def _room(model: Any, prompt_tokens: int, wanted: int) -> int:
    """Past its last position, a model with a table of them fails, and others write nonsense."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if positions <= 0:
        return wanted
    if prompt_tokens >= positions:
        raise ValueError(f"The prompt has {prompt_tokens} tokens, and the model reads {positions}.")
    return min(wanted, positions - (1 if model.config.is_encoder_decoder else prompt_tokens))
