"""From a GGUF file's metadata to the config that transformers would have for the model."""

from collections.abc import Callable, Mapping
from typing import Any

from typedraft.engine.models.rope import ORIGINAL

Fields = Mapping[str, Any]
Config = dict[str, Any]
LOCAL, GLOBAL = "sliding_attention", "full_attention"


def common_config(fields: Fields) -> Config:
    """`fields` has the metadata without the architecture's name, and the small RoPE tensors."""
    heads = _largest(fields["attention.head_count"])
    head_dim = fields.get("attention.key_length") or fields["embedding_length"] // heads
    return {
        "hidden_size": fields["embedding_length"],
        "intermediate_size": fields.get("feed_forward_length", 0),
        "num_hidden_layers": fields["block_count"] - fields.get("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": _largest(fields.get("attention.head_count_kv", heads)),
        "head_dim": head_dim,
        "max_position_embeddings": fields["context_length"],
        "rms_norm_eps": fields.get("attention.layer_norm_epsilon")
        or fields["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(fields, head_dim),
        "hidden_act": "silu",
        "tie_word_embeddings": True,  # an output head in the weights still counts
        "use_sliding_window": False,
        "sliding_window": fields.get("attention.sliding_window"),
        "num_local_experts": fields.get("expert_count", 0),
        "num_experts_per_tok": fields.get("expert_used_count"),
        "moe_intermediate_size": fields.get("expert_feed_forward_length"),
    }


def _largest(value: int | list[int]) -> int:
    return max(value) if isinstance(value, list) else value


def _rope(fields: Fields, head_dim: int) -> Config:
    kind = fields.get("rope.scaling.type", "none")
    rope = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": fields.get("rope.freq_base", 10000.0),
        "partial_rotary_factor": fields.get("rope.dimension_count", head_dim) / head_dim,
        "factor": fields.get("rope.scaling.factor"),
        ORIGINAL: fields.get("rope.scaling.original_context_length", fields["context_length"]),
        "beta_fast": fields.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": fields.get("rope.scaling.yarn_beta_slow"),
        "truncate": fields.get("rope.scaling.yarn_truncate", True),
        "attention_factor": fields.get("rope.scaling.yarn_attn_factor"),
        "mscale": 1.0,
        "mscale_all_dim": fields.get("rope.scaling.yarn_log_multiplier"),
        "llama_4_scaling_beta": fields.get("attention.temperature_scale", 0.0),
        "divisors": fields.get("rope_freqs", 1),
    }
    if "rope_factors_long" in fields:
        rope |= {
            "rope_type": "longrope",
            "long_factor": fields["rope_factors_long"],
            "short_factor": fields["rope_factors_short"],
            "attention_factor": fields.get("rope.scaling.attn_factor"),
        }
    return rope


def _every(period: int, config: Config, usual: str) -> list[str]:
    """The last layer of each period has full attention."""
    return [usual if (i + 1) % period else GLOBAL for i in range(config["num_hidden_layers"])]


def _llama(fields: Fields, config: Config) -> Config:
    return {"model_type": "mixtral" if config["num_local_experts"] else "llama"}


def _smollm3(fields: Fields, config: Config) -> Config:
    has_rope = [kind != GLOBAL for kind in _every(4, config, LOCAL)]
    return {
        "model_type": "smollm3",
        "no_rope_layers": fields.get("attention.rope_pattern", has_rope),
    }


def _granite(fields: Fields, config: Config) -> Config:
    shared = fields.get("expert_shared_feed_forward_length", 0)
    own = {
        "model_type": "granitemoe" if config["num_local_experts"] else "granite",
        "attention_multiplier": fields.get("attention.scale"),
        "embedding_multiplier": fields.get("embedding_scale", 1.0),
        "residual_multiplier": fields.get("residual_scale", 1.0),
        "logits_scaling": fields.get("logit_scale", 1.0),
    }
    has_rope, kinds = fields.get("rope.scaling.finetuned", True), _mixers(fields, config, "mamba")
    if has_rope and "mamba" not in kinds and not (config["num_local_experts"] and shared):
        return own
    return own | {
        "model_type": "granitemoehybrid",
        "layer_types": kinds,
        "position_embedding_type": "rope" if has_rope else "nope",
        "shared_intermediate_size": shared
        if shared or config["num_local_experts"]
        else config["intermediate_size"],
        "mamba_n_heads": fields.get("ssm.time_step_rank"),
        "mamba_n_groups": fields.get("ssm.group_count"),
        "mamba_d_state": fields.get("ssm.state_size"),
        "mamba_d_conv": fields.get("ssm.conv_kernel"),
        "mamba_expand": fields.get("ssm.inner_size", 0) / config["hidden_size"],
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    }


def _mixers(fields: Fields, config: Config, other: str) -> list[str]:
    """A layer with no KV heads has the `other` kind."""
    counts = fields.get("attention.head_count_kv", 1)
    counts = counts if isinstance(counts, list) else [counts] * config["num_hidden_layers"]
    return [GLOBAL if count else other for count in counts]


def _nemotron_h(fields: Fields, config: Config) -> Config:
    widths, mlp = fields["feed_forward_length"], "E" if config["num_local_experts"] else "-"
    kinds = zip(_mixers(fields, config, "mamba"), widths, strict=True)
    return {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": [
            mlp if n else "*" if kind == GLOBAL else "M" for kind, n in kinds
        ],
        "intermediate_size": max(widths),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "use_conv_bias": True,
        "use_bias": False,
        "n_groups": fields["ssm.group_count"],
        "mamba_num_heads": fields["ssm.time_step_rank"],
        "mamba_head_dim": fields["ssm.inner_size"] // fields["ssm.time_step_rank"],
        "ssm_state_size": fields["ssm.state_size"],
        "conv_kernel": fields["ssm.conv_kernel"],
        "n_routed_experts": config["num_local_experts"],
        "n_group": fields.get("expert_group_count", 1),
        "moe_latent_size": fields.get("moe_latent_size"),
        "moe_shared_expert_intermediate_size": fields.get("expert_shared_feed_forward_length"),
        "norm_topk_prob": fields.get("expert_weights_norm", False),
        "routed_scaling_factor": fields.get("expert_weights_scale", 1.0),
    }


def _gpt_oss(fields: Fields, config: Config) -> Config:
    """Older files do not say that its YaRN ramp is not truncated."""
    return {
        "model_type": "gpt_oss",
        "layer_types": _every(2, config, LOCAL),
        "swiglu_limit": 7.0,
        "rope_parameters": config["rope_parameters"]
        | {"truncate": fields.get("rope.scaling.yarn_truncate", False)},
    }


def _llama4(fields: Fields, config: Config) -> Config:
    """Files hold none of these constants, nor that Maverick, with 128 experts, has no QK norm."""
    step, count = fields["interleave_moe_layer_step"], config["num_hidden_layers"]
    is_chunked = config["sliding_window"] != 0
    kinds = _every(4, config, "chunked_attention") if is_chunked else [GLOBAL] * count
    return {
        "model_type": "llama4_text",
        "layer_types": kinds,
        "no_rope_layers": [kind != GLOBAL or not is_chunked for kind in kinds],
        "moe_layers": [*range(step - 1, count, step)],
        "intermediate_size": config["moe_intermediate_size"],
        "intermediate_size_mlp": config["intermediate_size"],
        "use_qk_norm": config["num_local_experts"] != 128,
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": True,
        "attn_scale": 0.1,
        "floor_scale": 8192,
    }


def _qwen3_moe(fields: Fields, config: Config) -> Config:
    sparse = {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True}
    return {"model_type": "qwen3_moe", **sparse}


def _qwen3_5(fields: Fields, config: Config) -> Config:
    kinds = _every(fields.get("full_attention_interval", 4), config, "linear_attention")
    if listed := fields.get("attention.recurrent_layers"):
        kinds = ["linear_attention" if recurrent else GLOBAL for recurrent in listed]
    return {
        "model_type": "qwen3_5_moe_text" if config["num_local_experts"] else "qwen3_5_text",
        "layer_types": kinds,
        "linear_num_key_heads": fields["ssm.group_count"],
        "linear_num_value_heads": fields["ssm.time_step_rank"],
        "linear_key_head_dim": fields["ssm.state_size"],
        "linear_value_head_dim": fields["ssm.inner_size"] // fields["ssm.time_step_rank"],
        "linear_conv_kernel_dim": fields["ssm.conv_kernel"],
        "tiled_value_heads": True,
        "shared_expert_intermediate_size": fields.get("expert_shared_feed_forward_length"),
    }


def _lfm2(fields: Fields, config: Config) -> Config:
    return {
        "model_type": "lfm2",
        "layer_types": _mixers(fields, config, "conv"),
        "conv_L_cache": fields["shortconv.l_cache"],
        "conv_bias": False,
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(fields: Fields, config: Config) -> Config:
    return _lfm2(fields, config) | {
        "model_type": "lfm2_moe",
        "num_dense_layers": fields["leading_dense_block_count"],
        "num_experts": config["num_local_experts"],
        "norm_topk_prob": True,
        "use_expert_bias": True,
        "routed_scaling_factor": fields.get("expert_weights_scale", 1.0),
    }


def _gemma(fields: Fields, config: Config, period: int, layers_of_27b: int) -> Config:
    """Files do not say that the 27B models scale their scores in another way."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    per_head = config["hidden_size"] // config["num_attention_heads"]
    pattern = fields.get("attention.sliding_window_pattern", period)
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": per_head if is_27b else config["head_dim"],
        "attn_logit_softcapping": fields.get("attn_logit_softcapping"),
        "final_logit_softcapping": fields.get("final_logit_softcapping"),
        "layer_types": [LOCAL if slides else GLOBAL for slides in pattern]
        if isinstance(pattern, list)
        else _every(pattern, config, LOCAL),
    }


def _gemma2(fields: Fields, config: Config) -> Config:
    return {"model_type": "gemma2", **_gemma(fields, config, 2, 46)}


def _gemma3(fields: Fields, config: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": fields.get("rope.freq_base_swa", 10000.0)}
    ropes = {LOCAL: local, GLOBAL: config["rope_parameters"]}
    return {"model_type": "gemma3_text", "rope_parameters": ropes, **_gemma(fields, config, 6, 62)}


def _gemma4(fields: Fields, config: Config) -> Config:
    layers, widths = range(config["num_hidden_layers"]), config["intermediate_size"]
    base, kv_heads = _gemma3(fields, config), fields["attention.head_count_kv"]
    dims = {GLOBAL: config["head_dim"], LOCAL: fields["attention.key_length_swa"]}
    return base | {
        "model_type": "gemma4_text",
        "per_layer_config": {
            str(i): {
                "head_dim": dims[base["layer_types"][i]],
                "num_key_value_heads": kv_heads[i] if isinstance(kv_heads, list) else kv_heads,
            }
            for i in layers
        },
        "intermediate_size": widths[0] if isinstance(widths, list) else widths,
        "use_double_wide_mlp": isinstance(widths, list) and widths[-1] != widths[0],
        "num_kv_shared_layers": fields.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": fields.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(config["num_local_experts"]),
        "num_experts": config["num_local_experts"],
        "top_k_experts": config["num_experts_per_tok"],
    }


ARCHITECTURES: dict[str, Callable[[Fields, Config], Config]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "llama": _llama,
    "llama4": _llama4,
    "mistral3": lambda *_: {"model_type": "ministral3"},
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "phi3": lambda *_: {"model_type": "phi3"},
    "qwen2": lambda *_: {"model_type": "qwen2"},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "qwen3moe": _qwen3_moe,
    "qwen3vl": lambda *_: {"model_type": "qwen3_vl_text"},
    "smollm3": _smollm3,
}
"""Each gives the fields that are its own."""
