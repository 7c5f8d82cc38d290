"""Quantize a model for vLLM or SGLang, and read the result back: export.py [MODEL] [OUT]"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_quant

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
out = sys.argv[2] if len(sys.argv) > 2 else "out/compressed-tensors"

# This fits the settings to servers, and raises before quantizing if vLLM would refuse them.
config = hf_quant.HfQuantConfig("int4", export_to="compressed-tensors")
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
hf_quant.export(model, out, to="compressed-tensors")
AutoTokenizer.from_pretrained(name).save_pretrained(out)

# `convert` goes the other way, from GPTQ, AWQ and Quark checkpoints too.
with tempfile.TemporaryDirectory() as folder:
    hf_quant.convert(out, folder)
    back = AutoModelForCausalLM.from_pretrained(folder).dequantize()
torch.testing.assert_close(back.state_dict(), model.dequantize().state_dict(), rtol=0, atol=0)
print(f"{out} holds exactly the quantized model's weights.")
