"""A small config for any model type."""

import copy
import inspect

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 131
# A config's sizes, by the names that families give them.
SIZES = {
    128: """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim n_embed
        word_embed_proj_dim attention_hidden_size lru_width output_embedding_size mm_hidden_size
        input_embedding_size projection_dim out_hidden_size cross_attention_hidden_size d_embed
        hidden_size_global vision_output_dim projector_input_dim projector_output_dim
        text_hidden_size adapter_in_dim adapter_out_dim adapter_input_size projection_hidden_dim""",
    192: """intermediate_size ffn_dim d_ff n_inner dff decoder_ffn_dim encoder_ffn_dim d_inner
        intermediate_size_mlp dense_intermediate_size ffn_hidden_size dim_ff mlp_dim
        feed_forward_size prefix_dense_intermediate_size mlp_only_intermediate_size
        projection_intermediate_size""",
    64: """moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank
        shared_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank o_lora_rank
        share_expert_dim expert_intermediate_size moe_hidden_size moe_latent_size
        shared_experts_intermediate_size downsample_hidden_size output_channels
        position_embedding_size""",
    32: """head_dim d_kv kv_channels dim_head d_head v_head_dim attention_head_dim global_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim swa_head_dim
        hidden_size_per_layer_input image_size""",
    16: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size
        chunk_size mamba_chunk_size patch_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        num_key_value_heads kv_n_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads
        swa_num_attention_heads swa_num_key_value_heads num_global_key_value_heads""",
    2: """num_experts_per_tok moe_top_k moe_topk moe_k top_k_experts zero_expert_num o_groups
        decoder_layers encoder_layers num_decoder_layers num_encoder_layers depth""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    VOCABULARY: """vocab_size vocab_size_per_layer_input encoder_vocab_size decoder_vocab_size
        unpadded_vocab_size encoder_hash_byte_group_vocab""",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks")
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 32}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
GEMMA_MOE = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
ALTERNATING = {"encoder_sparse_step": 2, "decoder_sparse_step": 2}


def rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **settings}}


# What shrinking by name gets wrong, and what turns on the experts that a default config lacks.
SPECIAL = {
    "bamba": {**MAMBA2, "attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {
            "hidden_size": 128,
            "ffn_hidden_size": 64,
            "moe_num_experts": 4,
            "moe_top_k": 2,
        },
    },
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": rope(mrope_section=[6, 6, 4])["rope_parameters"]}
    },
    "deepseek_ocr2_text": ROUTED | DENSE_THEN_SPARSE,
    "deepseek_v2": ROUTED,
    "diffusion_gemma_text": GEMMA_MOE,
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": ROUTED,
    "emu3": {"vocabulary_map": {"<image>": 130}},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 64, "channel_multiplier": [1, 1]},
    "ernie4_5_vl_moe_text": {**rope(mrope_section=[6, 6, 4]), "moe_intermediate_size": [64, 64]},
    "falcon_h1": {**MAMBA2, "mamba_d_ssm": 256},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {**GEMMA_MOE, "enable_moe_block": True},
    "glm4v_moe_text": rope(mrope_section=[2, 3, 3], partial_rotary_factor=0.5),
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**MAMBA2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "hy_v4_vl_text": rope(mrope_section=[2, 3, 3]),
    "hy_v4_vl_vision": {"max_image_size": 32},
    "inkling2_loop_text": {
        "num_hidden_layers": 4,
        "layer_types": None,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "inkling_vision": {"num_hidden_layers": 4, "patch_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1], "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 4},
    "nemotron_h": {
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "layers_block_type": ["mamba", "moe", "attention"],
    },
    "nllb-moe": ALTERNATING,
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [64, 64], "attn_layers": ["local", "local"]},
    "step3p5": {"sliding_window": 16},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "vitpose_backbone": {"part_features": 64},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 256,
        "mamba_dt_rank": 16,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk_settings(config, layers=2):
    """Constructor arguments that make a default config small."""
    accepted = inspect.signature(type(config).__init__).parameters
    given = {name: value for name, value in vars(config).items() if name in accepted}
    depth = next((given[name] for name in LAYER_COUNTS if isinstance(given.get(name), int)), None)
    settings = {}
    for name, value in given.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = type(value)(**shrunk_settings(value, layers))
        elif name in LAYER_COUNTS and isinstance(value, int):
            settings[name] = layers
        elif name in SIZE_OF and type(value) is int:
            settings[name] = SIZE_OF[name]
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            settings[name] = VOCABULARY - 1 - len(settings) % 20 if value not in range(9) else value
        elif isinstance(value, list | tuple) and len(value) == depth:
            # One layer of each kind, as far as there is room.
            kinds = [each for i, each in enumerate(value) if each not in value[:i]]
            per_layer = (kinds * layers)[:layers]
            settings[name] = [SIZE_OF[name]] * layers if name in SIZE_OF else per_layer
    if config.model_type == "diffusion_gemma":  # some versions give it no tower, yet need one
        settings["vision_config"] = tiny_config("gemma4_vision")
    if "is_decoder" in accepted and not getattr(config, "is_encoder_decoder", False):
        settings["is_decoder"] = True
    return settings | copy.deepcopy(SPECIAL.get(config.model_type, {}))


def tiny_config(model_type, **changes):
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**{**shrunk_settings(config_class()), **changes})
