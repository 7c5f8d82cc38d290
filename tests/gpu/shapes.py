"""The shapes of two real models, for checks and timings with random weights."""

from transformers import AutoConfig

REAL_SHAPES = {
    "Llama-3-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
}
TINY_SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}


def real_config(name, layers, tiny=False, **changes):
    """The model has no end-of-text token, so `generate` always writes as much as it is asked to."""
    settings = REAL_SHAPES[name] | {"num_hidden_layers": layers, "eos_token_id": None} | changes
    if tiny:
        settings |= {key: size for key, size in TINY_SIZES.items() if key in settings}
    return AutoConfig.for_model(**settings)
