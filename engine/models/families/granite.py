"""Granite: Llama with four multipliers, and maybe experts. Granite 4 runs where it has no Mamba
layers or experts."""

from collections.abc import Callable
from dataclasses import replace

from typedraft.engine.models.config import Config, read_heads, read_model
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.spec import ExpertsSpec, LayerSpec, ModelSpec, UnsupportedError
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


def granite4_layer(config: Config, index: int) -> LayerSpec:
    if config.num_local_experts or config.layer_types[index] not in ("attention", "full_attention"):
        raise UnsupportedError
    attention = (
        llama.attention(config) if config.position_embedding_type == "rope" else read_heads(config)
    )
    return LayerSpec(
        index,
        replace(attention, scale=config.attention_multiplier),
        replace(llama.mlp(config), width=config.shared_intermediate_size),
    )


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
    return Unfused(Renamed(weights, {"mlp.down_proj": "shared_mlp.output_linear"}), parts)


def moe_weights(weights: Weights, spec: ModelSpec) -> Weights:
    return Unstacked(Renamed(weights, EXPERTS_NAMES), spec)


GRANITE_MOE = Family(lambda config: model(config, moe_layer), moe_weights, llama.DEFAULTS)
GRANITE = Family(model, defaults=llama.DEFAULTS)
GRANITE4 = Family(lambda config: model(config, granite4_layer), granite4_weights, llama.DEFAULTS)
