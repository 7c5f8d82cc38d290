"""Tiny models that vLLM can build, which needs a few settings that Transformers does without."""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from support.tiny_configs import tiny_config

BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
HEADS = {"head_dim": 32}
ONE_DENSE_LAYER = {"first_k_dense_replace": 1}
CHANGES = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": BIASED_ROUTER,
    "falcon": {"ffn_hidden_size": 512},
    "gemma4": {"vision_config": tiny_config("gemma4_vision")},
    "glm4_moe": HEADS,
    "glm4_moe_lite": BIASED_ROUTER | ONE_DENSE_LAYER,
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    # Square experts would leave it open whether a stack is transposed.
    "qwen3_vl_moe": {
        "text_config": tiny_config(
            "qwen3_vl_moe_text", norm_topk_prob=True, num_experts=4, moe_intermediate_size=192
        )
    },
}


def served_model(name, untied=False, **changes):
    """`name` is a model type, with a slash and its language model's if it takes any."""
    model_type, _, inner = name.partition("/")
    if inner:
        changes["text_config"] = tiny_config(inner)
    sees = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    config = tiny_config(model_type, **copy.deepcopy(CHANGES.get(model_type, {})) | changes)
    if untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # Zeros would compare equal however they were read.
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(0, 0.02)
    return model
