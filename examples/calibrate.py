"""Calibrate a model at 3.5 bits a weight, and save it: calibrate.py [MODEL] [OUT] [DATA]

DATA is a file of texts or conversations. Without one, the model writes its own text. On a CPU, this
takes some minutes.
"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_quant

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
out = sys.argv[2] if len(sys.argv) > 2 else "out/calibrated"
data = Path(sys.argv[3]) if len(sys.argv) > 3 else None

config = hf_quant.HfQuantConfig(method="calibrated", target_bits=3.5, dataset=data)
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config, device_map="auto")
print(hf_quant.report(model))  # the layers that matter most have the wider formats
model.save_pretrained(out)
AutoTokenizer.from_pretrained(name).save_pretrained(out)
print(f"To judge it: hf-quant eval {out} --original {name}")
