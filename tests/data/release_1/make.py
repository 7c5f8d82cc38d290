"""Writes this folder's files. It runs on release 1; README.md says how."""

import gzip
import io
import json
import pickletools
import sys
import zipfile
from pathlib import Path

import torch
import transformers
from hf_quant.nn.convert import KINDS
from hf_quant_integrations._command_line import add_commands
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import hf_quant
from hf_quant import HfQuantConfig

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1]))
from support import public_api  # noqa: E402

TOKENS = torch.tensor([[11, 7, 23, 30, 5, 14, 18], [2, 29, 13, 14, 21, 4, 9]])
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
MIXTRAL = {**SIZES, "num_local_experts": 3, "num_experts_per_tok": 2}
DBRX = {
    "vocab_size": 32,
    "d_model": 32,
    "n_layers": 1,
    "n_heads": 2,
    "initializer_range": 0.2,
    "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
    "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 3, "moe_top_k": 2},
}


def quantized(model_type, sizes, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes)).eval()
    return hf_quant.quantize(model, HfQuantConfig(**settings))


def adapted():
    config = LoraConfig(
        r=2,
        init_lora_weights=False,
        target_modules=["q_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    return get_peft_model(quantized("mixtral", MIXTRAL), config).eval()


def plain():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    model[2].weight = model[0].weight
    return hf_quant.quantize(model, HfQuantConfig("int3", embeddings="int8"))


def write_pickle(path, value):
    """Returns the names of ours that the pickle holds."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(buffer.getvalue(), mtime=0))
    operations = pickletools.genops(zipfile.ZipFile(buffer).read("archive/data.pkl"))
    names = {argument.replace(" ", ":") for op, argument, _ in operations if op.name == "GLOBAL"}
    return {name for name in names if name.startswith("hf_quant")}


def write_lines(path, entries):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@torch.no_grad()
def main():
    models = {
        "dense": quantized("llama", SIZES, overrides={"mlp": "mxfp4"}),
        "experts": quantized("mixtral", MIXTRAL),
        "tied": quantized("llama", {**SIZES, "tie_word_embeddings": True}, embeddings="int8"),
        "dbrx": quantized("dbrx", DBRX),
        "lora": adapted(),
    }
    folder = HERE / f"transformers_{transformers.__version__.rpartition('.')[0]}"
    names = set()
    for name, model in models.items():
        names |= write_pickle(folder / f"{name}.pt.gz", (model, TOKENS, model(TOKENS).logits))
    if "--models-only" in sys.argv:
        return

    model = plain()
    names |= write_pickle(HERE / "plain.pt.gz", (model, TOKENS, model(TOKENS)))
    values = {
        "config": HfQuantConfig("int3", group_size=32, overrides={"mlp": "int8"}),
        "report": hf_quant.report(model),
        "printed_report": str(hf_quant.report(model)),
        "weight": model[1].packed(),
        "decoded": model[1].packed().decode(),
    }
    names |= write_pickle(HERE / "values.pt.gz", values)
    write_pickle(HERE / "state_dict.pt.gz", models["experts"].state_dict())
    (HERE / "state_dict_sizes.json").write_text(json.dumps(MIXTRAL) + "\n")
    models["lora"].save_pretrained(HERE / "adapter")
    (HERE / "adapter" / "README.md").unlink()
    logits = {name: models[name](TOKENS).logits for name in ("experts", "lora")}
    save_file({"input_ids": TOKENS, **logits}, HERE / "expected.safetensors")

    for value in (*KINDS, *public_api.public_objects().values()):
        if getattr(value, "__module__", "").startswith("hf_quant"):
            names.add(f"{value.__module__}:{value.__qualname__}")
    (HERE / "pickled_names.txt").write_text("\n".join(sorted(names)) + "\n")
    write_lines(HERE / "names.json", public_api.describe_names())
    write_lines(HERE / "commands.json", public_api.describe_commands(add_commands))


if __name__ == "__main__":
    main()
