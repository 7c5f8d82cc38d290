"""Quantize a model, generate, save and reload; print its size and speed beside the original's."""

import argparse
import tempfile
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import hf_quant


def generate(model: Any, prompt: Any, tokens: int) -> tuple[torch.Tensor, float]:
    """The new tokens, and how many came in a second."""
    prompt = prompt.to(model.device)
    model.generate(**prompt, max_new_tokens=2, do_sample=False)  # First calls are slow.
    start = time.perf_counter()
    output = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)
    new = output[0, prompt["input_ids"].shape[1] :].cpu()
    return new, len(new) / (time.perf_counter() - start)


def encode(tokenizer: Any, text: str) -> Any:
    if not tokenizer.chat_template:
        return tokenizer(text, return_tensors="pt")
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a causal LM's name or folder",
    )
    parser.add_argument("--weights", default="int4", help="the format (default: int4)")
    parser.add_argument(
        "--prompt", default="What is the capital of France, and what is it known for?"
    )
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate at most")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    try:
        config = hf_quant.HfQuantConfig(arguments.weights)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    prompt = encode(tokenizer, arguments.prompt)

    results = {}
    for label, settings in (("original", None), (config.weights, config)):
        model = AutoModelForCausalLM.from_pretrained(
            arguments.model, quantization_config=settings, device_map="auto"
        )
        new, speed = generate(model, prompt, arguments.tokens)
        results[label] = model.get_memory_footprint() / 2**20, speed
        print(f"[{label}] {' '.join(tokenizer.decode(new, skip_special_tokens=True).split())}\n")
        if settings is None:
            del model  # The two are then never in memory together.

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        reloaded = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
        if not torch.equal(reloaded(**prompt).logits, model(**prompt).logits):
            raise SystemExit("The reloaded model gives other logits.")

    print(f"{'':10} {'MiB':>8} {'tokens/s':>9}")
    for label, (size, speed) in results.items():
        print(f"{label:10} {size:8.1f} {speed:9.1f}")
    (float_size, float_speed), (size, speed) = results.values()
    backends = {entry.backend for entry in hf_quant.report(model).entries if entry.backend}
    print(
        f"\n{config.weights} has {size / float_size:.2f} of the size and {speed / float_speed:.1f} "
        f"times the speed, on the {' and '.join(sorted(backends))} backend."
    )
    print("It was saved and reloaded, with identical logits.")


if __name__ == "__main__":
    main()
