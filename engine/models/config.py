"""Reads the fields that transformers' configs have in common."""

from collections.abc import Callable
from typing import Any, TypeAlias

from typedraft.engine.models.spec import AttentionSpec, LayerSpec, ModelSpec

Config: TypeAlias = Any
"""One of transformers' configs, of the text model."""


def read_model(config: Config, layer: Callable[[Config, int], LayerSpec]) -> ModelSpec:
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context=read_context(config),
        layers=tuple(layer(config, index) for index in range(config.num_hidden_layers)),
        last_layer=config.num_hidden_layers - 1,
        epsilon=getattr(config, "rms_norm_eps", 0),
        tied=getattr(config, "tie_word_embeddings", False),
    )


def read_context(config: Config) -> int:
    context: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, the whole batch would switch frequencies
        context = rope.get("original_max_position_embeddings", context)
    return context


def read_heads(config: Config) -> AttentionSpec:
    heads = config.num_attention_heads
    return AttentionSpec(
        heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
    )


def read_window(config: Config, index: int) -> int | None:
    """Where a config lists no layer types, its window holds for all layers."""
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[index] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or None) if slides else None
