"""LFM2: in most layers a gated short convolution takes the place of attention. In the
models with experts, those are scored by a sigmoid and chosen with a bias."""

from collections.abc import Callable
from functools import partial

from typedraft.engine.kernels.interface import Routing
from typedraft.engine.models.config import Config, read_model
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.spec import (
    ConvolutionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    UnsupportedError,
)
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Renamed, Unstacked

NAMES = {
    "model.norm.": "model.embedding_norm.",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "out_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    ".mlp.": ".feed_forward.",
    "gate_proj.": "w1.",
    ".down_proj.": ".w2.",
    ".up_proj.": ".w3.",
}


def dense_mlp(config: Config, index: int) -> MlpSpec:
    width = config.values.get("block_ff_dim") or config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = int(2 * width / 3)
        if config.block_ffn_dim_multiplier is not None:
            width = int(config.block_ffn_dim_multiplier * width)
            width += -width % config.block_multiple_of
    return MlpSpec(width)


def mixture(config: Config, index: int) -> MlpSpec:
    if index < config.num_dense_layers:
        return MlpSpec(config.intermediate_size)
    experts = ExpertsSpec(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        Routing(sigmoid=True, renormalise=config.norm_topk_prob, epsilon=1e-6),
        config.routed_scaling_factor,
        has_choice_bias=config.use_expert_bias,
    )
    return MlpSpec(0, experts=experts)


def model(mlp: Callable[[Config, int], MlpSpec], config: Config) -> ModelSpec:
    def layer(config: Config, index: int) -> LayerSpec:
        if config.layer_types[index] != "conv":
            return LayerSpec(index, llama.attention(config, qk_norm=True), mlp(config, index))
        if config.conv_bias:
            raise UnsupportedError
        convolution = ConvolutionSpec(config.hidden_size, config.conv_L_cache)
        return LayerSpec(index, convolution, mlp(config, index))

    return read_model(config, layer, epsilon=config.norm_eps)


def weights(source: Weights, spec: ModelSpec) -> Weights:
    return Unstacked(Renamed(source, NAMES), spec)


LFM2 = Family(partial(model, dense_mlp), weights, llama.DEFAULTS)
LFM2_MOE = Family(partial(model, mixture), weights, llama.DEFAULTS)
