"""`hf-quant generate`."""

from argparse import Namespace
from typing import Any

from transformers import TextStreamer

from hf_quant import QuantizedCache, host
from hf_quant.config import LOAD_ONLY

from ..named_model import NamedModel
from ..settings import quantizing_flags, read_config
from ..weights_check import check_weights


def run(arguments: Namespace) -> None:
    config = read_config(arguments)
    named = NamedModel.of(arguments)
    named.refuse_quantizing_twice()
    is_quantized = named.is_quantized or quantizing_flags(arguments)
    if not is_quantized and (given := [name for name in LOAD_ONLY if name in arguments]):
        raise ValueError(f"--{given[0]} is for a quantized model, and {named.name} is float.")
    tokenizer = named.tokenizer()
    prompt = _encode(tokenizer, arguments.prompt, is_chat=not arguments.no_chat_template)
    meta_model = named.meta_model()
    if not meta_model.can_generate() or meta_model.main_input_name != "input_ids":
        raise ValueError(f"{type(meta_model).__name__} does not generate from text.")
    new_tokens = _room(named, prompt["input_ids"].numel(), arguments.max_new_tokens)
    if quantizing_flags(arguments):
        named.add_tokenizer(config)
        check_weights(named, download=True)
    model = named.load(config if is_quantized else None, device_map=arguments.device)
    cache = {}
    if config.cache_format and not is_quantized:  # a float model has no config to hold the setting
        cache[host.cache_argument(model)] = QuantizedCache(model.config, config.cache_format)
    model.generate(
        **cache,
        **{name: value.to(host.execution_device(model)) for name, value in prompt.items()},
        max_new_tokens=new_tokens,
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


def _room(model: NamedModel, prompt_tokens: int, wanted: int) -> int:
    """How many of the wanted tokens fit. Past its last position, a model fails or babbles."""
    positions = model.positions
    if positions is None:
        return wanted
    if prompt_tokens >= positions:
        raise ValueError(f"The prompt has {prompt_tokens} tokens, and the model reads {positions}.")
    return min(wanted, positions - (1 if model.config.is_encoder_decoder else prompt_tokens))
