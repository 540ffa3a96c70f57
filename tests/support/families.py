"""A tiny config for each family, with every feature that is the family's own switched on."""

ORIGINAL = "original_max_position_embeddings"
LOCAL, GLOBAL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 99.0, ORIGINAL: 16}
MULTIPLIERS = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.0,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 16, "sliding_window": 9, "layer_types": [LOCAL, GLOBAL]}
GEMMA4 = {
    **GEMMA,
    "num_hidden_layers": 4,
    "layer_types": [LOCAL, GLOBAL] * 2,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
}
DELTA_NETS = {
    "head_dim": 16,
    "layer_types": ["linear_attention", GLOBAL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
DENSE_GRANITE4 = {
    **MULTIPLIERS,
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 40,
    "position_embedding_type": "rope",
    "mamba_n_heads": 8,
}

FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "smollm3": {"num_hidden_layers": 4},
    "granite": MULTIPLIERS,
    "granitemoe": {**MULTIPLIERS, "num_local_experts": 5, "num_experts_per_tok": 2},
    "granitemoehybrid": {
        **DENSE_GRANITE4,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "position_embedding_type": "nope",
        "mamba_d_state": 12,
    },
    "gpt_oss": {
        **GEMMA,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_parameters": {**YARN, "truncate": False},
    },
    "nemotron_h": {
        "hybrid_override_pattern": "ME*-",
        "num_hidden_layers": 4,
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 20,
        "n_groups": 2,
        "ssm_state_size": 12,
        "n_routed_experts": 5,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 24,
        "routed_scaling_factor": 2.5,
    },
    "lfm2_moe": {
        **EXPERTS,
        "layer_types": ["conv", GLOBAL],
        "num_dense_layers": 1,
        "routed_scaling_factor": 1.5,
    },
    "llama4_text": {
        "head_dim": 16,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 11,
        "floor_scale": 5,
        "attn_scale": 0.5,
        "num_local_experts": 4,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 88,
    },
    "phi3": {"sliding_window": 9, "partial_rotary_factor": 0.5},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": {
            **YARN,
            "llama_4_scaling_beta": 0.5,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "gemma2": {**GEMMA, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {**GEMMA, "query_pre_attn_scalar": 9},
    "gemma4_text": {
        **GEMMA4,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4_unified_text": {**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "mixtral": {"num_local_experts": 4, "sliding_window": 9},
    "qwen3_moe": {**EXPERTS, "mlp_only_layers": [0]},
    "lfm2": {"layer_types": ["conv", GLOBAL], "block_multiple_of": 8},
    "qwen3_5_text": DELTA_NETS,
    "qwen3_5_moe_text": {**DELTA_NETS, **EXPERTS, "shared_expert_intermediate_size": 24},
}
