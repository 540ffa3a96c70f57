"""Gemma 4: wider heads in global layers, late layers that read earlier ones' keys, an embedding
for each layer, and in some models experts beside the MLP."""

from dataclasses import replace

from typedraft.engine.models.config import Config, read_activation, read_heads, read_window
from typedraft.engine.models.families import Family, gemma
from typedraft.engine.models.rope import read_rope
from typedraft.engine.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    UnsupportedError,
)
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Renamed, Unstacked

GLOBAL_HEAD_DIM = 512


def heads_of(config: Config, index: int) -> AttentionSpec:
    heads, values = read_heads(config), config.values
    if "per_layer_config" in values:
        own = {int(key): each for key, each in values["per_layer_config"].items()}.get(index, {})
    elif config.layer_types[index] == "full_attention":
        own = {"head_dim": values.get("global_head_dim", GLOBAL_HEAD_DIM)}
        if config.attention_k_eq_v:
            own["num_key_value_heads"] = values.get("num_global_key_value_heads")
    else:
        own = {}
    return replace(
        heads,
        head_dim=own.get("head_dim") or heads.head_dim,
        kv_heads=own.get("num_key_value_heads") or heads.kv_heads,
    )


def layer(config: Config, index: int) -> LayerSpec:
    heads, kinds = heads_of(config, index), config.layer_types
    with_own_keys = range(config.num_hidden_layers - config.num_kv_shared_layers)
    shares = index not in with_own_keys
    attention = replace(
        heads,
        rope=read_rope(config, config.rope_parameters[kinds[index]], heads.head_dim),
        window=read_window(config, index),
        qk_norm=True,
        value_norm=True,
        scale=1.0,
        keys_from=max(i for i in with_own_keys if kinds[i] == kinds[index]) if shares else None,
    )
    width = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
    experts = None
    if config.enable_moe_block:
        experts = ExpertsSpec(
            config.num_experts, config.top_k_experts, config.moe_intermediate_size
        )
    return LayerSpec(
        index, attention, MlpSpec(width, read_activation(config.hidden_activation), experts)
    )


def model(config: Config) -> ModelSpec:
    width = config.hidden_size_per_layer_input
    if width and config.vocab_size_per_layer_input != config.vocab_size:
        raise UnsupportedError
    return gemma.model(config, layer, layer_input_width=width)


def weights(source: Weights, spec: ModelSpec) -> Weights:
    """Where a layer has no projection for its values, that of its keys serves."""
    names = {"v_proj": "k_proj", "mlp.gate.": "router.proj.", "mlp.experts.": "experts."}
    return Unstacked(Renamed(source, names), spec)


GEMMA4 = Family(model, weights, outgrows_float16=True)
GEMMA4_UNIFIED = replace(
    GEMMA4, defaults={"enable_moe_block": False, "hidden_size_per_layer_input": 0}
)
