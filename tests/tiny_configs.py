"""A small config for any model type."""

import inspect

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 131
# A config's sizes, by the names that families give them.
SIZES = {
    128: """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim n_embed
        word_embed_proj_dim attention_hidden_size lru_width output_embedding_size mm_hidden_size
        input_embedding_size projection_dim out_hidden_size cross_attention_hidden_size d_embed
        hidden_size_global vision_output_dim projector_input_dim projector_output_dim""",
    192: """intermediate_size ffn_dim d_ff n_inner dff decoder_ffn_dim encoder_ffn_dim d_inner
        intermediate_size_mlp dense_intermediate_size ffn_hidden_size dim_ff mlp_dim
        feed_forward_size prefix_dense_intermediate_size""",
    64: """moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank
        shared_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank o_lora_rank
        share_expert_dim expert_intermediate_size moe_hidden_size moe_latent_size""",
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
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_vocab_size decoder_vocab_size",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks")
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 32}
SPECIAL = {
    "bamba": {**MAMBA2, "attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 128, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "falcon_h1": {**MAMBA2, "mamba_d_ssm": 256},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**MAMBA2, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 32, "layers_block_type": ["mamba", "moe", "attention"]},
}  # fmt: skip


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
    if "is_decoder" in accepted and not getattr(config, "is_encoder_decoder", False):
        settings["is_decoder"] = True
    return settings | SPECIAL.get(config.model_type, {})


def tiny_config(model_type, **changes):
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**{**shrunk_settings(config_class()), **changes})
