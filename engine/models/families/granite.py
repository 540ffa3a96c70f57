"""Granite: Llama with four multipliers, and maybe experts. Granite 4 may also have Mamba-2
layers, and an MLP beside its experts."""

from collections.abc import Callable
from dataclasses import replace

from typedraft.engine.models.config import Config, check_mamba, read_heads, read_model
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.spec import ExpertsSpec, LayerSpec, MambaSpec, ModelSpec
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Renamed, Unfused, Unstacked, side_by_side

EXPERTS_NAMES = {
    "mlp.gate.": "block_sparse_moe.router.layer.",
    "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
}


def layer(config: Config, index: int) -> LayerSpec:
    return llama.layer(config, index, scale=config.attention_multiplier)


def moe_layer(config: Config, index: int) -> LayerSpec:
    dense = layer(config, index)
    experts = ExpertsSpec(config.num_local_experts, config.num_experts_per_tok, dense.mlp.width)
    return replace(dense, mlp=replace(dense.mlp, width=0, experts=experts))


def mamba(config: Config) -> MambaSpec:
    has_biases = config.mamba_conv_bias, config.mamba_proj_bias
    check_mamba(config, plain=has_biases == (True, False) and config.hidden_act == "silu")
    heads = config.mamba_n_heads
    head_dim = int(config.mamba_expand * config.hidden_size) // heads
    return MambaSpec(
        config.mamba_n_groups, heads, config.mamba_d_state, head_dim, config.mamba_d_conv
    )


def granite4_layer(config: Config, index: int) -> LayerSpec:
    mlp, count = llama.mlp(config), config.num_local_experts
    experts = ExpertsSpec(count, config.num_experts_per_tok, mlp.width) if count else None
    mlp = replace(mlp, width=config.shared_intermediate_size, experts=experts)
    if config.layer_types[index] not in ("attention", "full_attention"):
        return LayerSpec(index, mamba(config), mlp)
    attention = (
        llama.attention(config) if config.position_embedding_type == "rope" else read_heads(config)
    )
    return LayerSpec(index, replace(attention, scale=config.attention_multiplier), mlp)


def model(config: Config, each: Callable[[Config, int], LayerSpec] = layer) -> ModelSpec:
    return read_model(
        config,
        each,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def granite4_weights(weights: Weights, spec: ModelSpec) -> Weights:
    width = spec.layers[0].mlp.width
    parts = side_by_side("shared_mlp.input_linear", {"mlp.gate_proj": width, "mlp.up_proj": width})
    weights = Renamed(weights, {"mlp.down_proj": "shared_mlp.output_linear"})
    return moe_weights(Unfused(weights, parts), spec)


def moe_weights(weights: Weights, spec: ModelSpec) -> Weights:
    return Unstacked(Renamed(weights, EXPERTS_NAMES), spec)


GRANITE_MOE = Family(lambda config: model(config, moe_layer), moe_weights, llama.DEFAULTS)
GRANITE = Family(model, defaults=llama.DEFAULTS)
GRANITE4 = Family(lambda config: model(config, granite4_layer), granite4_weights, llama.DEFAULTS)
