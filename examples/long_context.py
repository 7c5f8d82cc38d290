"""Generate with a 4-bit cache of keys and values: long_context.py [MODEL]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_quant

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

config = hf_quant.HfQuantConfig("int4", kv_cache="int4")
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
tokenizer = AutoTokenizer.from_pretrained(name)
prompt = tokenizer("Once upon a time", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=150)[0]))
print(hf_quant.report(model))  # This gives the cache's bytes for each token too.
