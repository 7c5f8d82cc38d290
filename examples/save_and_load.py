"""Quantize a model as it loads, save it, and read it back: save_and_load.py [MODEL] [OUT]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_quant

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
out = sys.argv[2] if len(sys.argv) > 2 else "out/int4"

config = hf_quant.HfQuantConfig("int4", embeddings="int8")
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config, device_map="auto")
tokenizer = AutoTokenizer.from_pretrained(name)
model.save_pretrained(out)
tokenizer.save_pretrained(out)

# Any program that uses Transformers can do this, on any device.
model = AutoModelForCausalLM.from_pretrained(out, device_map="auto")
print(hf_quant.report(model))
prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]))
