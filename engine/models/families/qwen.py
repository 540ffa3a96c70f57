"""Qwen2 and 2.5 have biases, which the decoder finds by itself. Qwen3 norms queries and keys."""

from dataclasses import replace
from typing import Any

from typedraft.engine.models.config import Config, read_model, read_window
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.spec import ExpertsSpec, LayerSpec
from typedraft.engine.models.weights.transforms import Unstacked

DEFAULTS = {"use_sliding_window": False}


def qwen2_layer(config: Config, index: int, **fields: Any) -> LayerSpec:
    window = read_window(config, index) if config.use_sliding_window else None
    return llama.layer(config, index, window=window, **fields)


def qwen3_layer(config: Config, index: int) -> LayerSpec:
    return qwen2_layer(config, index, qk_norm=True)


def vision_language_layer(config: Config, index: int) -> LayerSpec:
    """On text, all three axes of its RoPE have the token's position."""
    return llama.layer(config, index, qk_norm=True)


def moe_layer(config: Config, index: int) -> LayerSpec:
    dense = qwen3_layer(config, index)
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return dense
    experts = ExpertsSpec(
        config.values.get("num_local_experts") or config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        config.norm_topk_prob,
    )
    return replace(dense, mlp=replace(dense.mlp, width=0, experts=experts))


QWEN2 = Family(lambda config: read_model(config, qwen2_layer), defaults=llama.DEFAULTS | DEFAULTS)
QWEN3 = Family(lambda config: read_model(config, qwen3_layer), defaults=DEFAULTS)
QWEN3_VL = Family(lambda config: read_model(config, vision_language_layer))
QWEN3_MOE = Family(lambda config: read_model(config, moe_layer), Unstacked, DEFAULTS)
