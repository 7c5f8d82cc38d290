"""Train a LoRA adapter on a quantized model, and save it: finetune.py [MODEL] [OUT]"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant import HfQuantConfig

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
out = sys.argv[2] if len(sys.argv) > 2 else "out/adapter"

model = AutoModelForCausalLM.from_pretrained(name, quantization_config=HfQuantConfig("int4"))
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear")).train()
tokens = AutoTokenizer.from_pretrained(name)("Figs are sold on Fridays.", return_tensors="pt")

optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
for step in range(10):
    loss = model(**tokens, labels=tokens["input_ids"]).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"Step {step + 1} has a loss of {loss.item():.3f}.")
model.save_pretrained(out)  # This writes only the adapter.
