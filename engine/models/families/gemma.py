"""Gemma 2 and 3: a norm after each part too, GELU, and local layers between global ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from typedraft.engine.models.config import (
    Config,
    read_activation,
    read_heads,
    read_model,
    read_window,
)
from typedraft.engine.models.families import Family
from typedraft.engine.models.rope import read_rope
from typedraft.engine.models.spec import LayerSpec, MlpSpec, ModelSpec, UnsupportedError
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Mapped


def model(config: Config, layer: Callable[[Config, int], LayerSpec], **fields: Any) -> ModelSpec:
    if config.values.get("use_bidirectional_attention") in (True, "all"):
        raise UnsupportedError
    return read_model(
        config,
        layer,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        output_norms=True,
        **fields,
    )


def _layer(config: Config, index: int, rope: dict[str, Any], **fields: Any) -> LayerSpec:
    attention = replace(
        read_heads(config),
        rope=read_rope(config, rope, config.head_dim),
        window=read_window(config, index),
        scale=config.query_pre_attn_scalar**-0.5,
        **fields,
    )
    mlp = MlpSpec(config.intermediate_size, read_activation(config.hidden_activation))
    return LayerSpec(index, attention, mlp)


def gemma2_layer(config: Config, index: int) -> LayerSpec:
    return _layer(config, index, config.rope_parameters, softcap=config.attn_logit_softcapping)


def gemma3_layer(config: Config, index: int) -> LayerSpec:
    return _layer(config, index, config.rope_parameters[config.layer_types[index]], qk_norm=True)


def weights(source: Weights, spec: ModelSpec) -> Weights:
    """Its norms are stored less 1."""
    return Mapped(source, r"norm\.weight$", lambda values: values + 1)


GEMMA2 = Family(lambda config: model(config, gemma2_layer), weights, outgrows_float16=True)
GEMMA3 = Family(lambda config: model(config, gemma3_layer), weights, outgrows_float16=True)
