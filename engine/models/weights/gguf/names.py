"""From the name of a tensor in transformers to its name in a GGUF file."""

import re

WHOLE_MODEL = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.embedding_norm": "token_embd_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate ffn_gate_shexp",
    "mlp.up_proj": "ffn_up ffn_up_shexp",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down ffn_down_shexp",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
    **{f"nextn.{x}": f"nextn.{x}" for x in ("enorm", "hnorm", "eh_proj", "shared_head_norm")},
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
"""Each is followed by .weight or .bias. Of several names, the first that a file has counts."""
BARE = {
    "mlp.experts.gate_proj": "ffn_gate_exps.weight",
    "mlp.experts.up_proj": "ffn_up_exps.weight",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mamba.A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mamba.dt_bias": "ssm_dt.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.expert_bias": "exp_probs_b.bias",
    **{f"mlp.experts.{x}_proj_bias": f"ffn_{x}_exps.bias" for x in ("gate", "up", "down")},
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def candidates(name: str) -> list[str]:
    stem, _, kind = name.rpartition(".")
    if not (layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)):
        return [f"{WHOLE_MODEL[stem]}.{kind}"] if stem in WHOLE_MODEL else []
    if layer[2] in BARE:
        return [f"blk.{layer[1]}.{BARE[layer[2]]}"]
    return [
        f"blk.{layer[1]}.{own}.{kind}" for own in LAYER.get(layer[2].rpartition(".")[0], "").split()
    ]
