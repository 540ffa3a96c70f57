"""LFM2: in most layers a gated short convolution takes the place of attention."""

from typedraft.engine.models.config import Config, read_model
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.spec import (
    ConvolutionSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    UnsupportedError,
)
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Renamed

NAMES = {
    "model.norm.": "model.embedding_norm.",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "out_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def mlp(config: Config) -> MlpSpec:
    width = config.values.get("block_ff_dim") or config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = int(2 * width / 3)
        if config.block_ffn_dim_multiplier is not None:
            width = int(config.block_ffn_dim_multiplier * width)
            width += -width % config.block_multiple_of
    return MlpSpec(width)


def layer(config: Config, index: int) -> LayerSpec:
    if config.layer_types[index] != "conv":
        return LayerSpec(index, llama.attention(config, qk_norm=True), mlp(config))
    if config.conv_bias:
        raise UnsupportedError
    return LayerSpec(index, ConvolutionSpec(config.hidden_size, config.conv_L_cache), mlp(config))


def weights(source: Weights, spec: ModelSpec) -> Weights:
    return Renamed(source, NAMES)


LFM2 = Family(
    lambda config: read_model(config, layer, epsilon=config.norm_eps), weights, llama.DEFAULTS
)
