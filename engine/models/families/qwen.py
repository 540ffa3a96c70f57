"""Qwen2 and 2.5 have biases, which the decoder finds by itself. Qwen3 norms queries and keys."""

from dataclasses import replace
from typing import Any

from typedraft.engine.kernels.interface import Routing
from typedraft.engine.models.config import Config, read_model, read_window
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.rope import with_picture_axes
from typedraft.engine.models.spec import AttentionSpec, ExpertsSpec, LayerSpec
from typedraft.engine.models.weights.transforms import Unstacked

DEFAULTS = {"use_sliding_window": False}


def qwen2_layer(config: Config, index: int, **fields: Any) -> LayerSpec:
    window = read_window(config, index) if config.use_sliding_window else None
    return llama.layer(config, index, window=window, **fields)


def qwen3_layer(config: Config, index: int) -> LayerSpec:
    return qwen2_layer(config, index, qk_norm=True)


def with_three_axes(config: Config, attention: AttentionSpec, usual: list[int]) -> AttentionSpec:
    """On text, all three have the token's position."""
    assert attention.rope
    sections = config.rope_parameters.get("mrope_section", usual)
    return replace(attention, rope=with_picture_axes(attention.rope, sections))


def vision_language_layer(config: Config, index: int) -> LayerSpec:
    attention = with_three_axes(config, llama.attention(config, qk_norm=True), [24, 20, 20])
    return LayerSpec(index, attention, llama.mlp(config))


def moe_layer(config: Config, index: int) -> LayerSpec:
    dense = qwen3_layer(config, index)
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return dense
    experts = ExpertsSpec(
        config.values.get("num_local_experts") or config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        Routing(renormalise=config.norm_topk_prob),
    )
    return replace(dense, mlp=replace(dense.mlp, width=0, experts=experts))


QWEN2 = Family(lambda config: read_model(config, qwen2_layer), defaults=llama.DEFAULTS | DEFAULTS)
QWEN3 = Family(lambda config: read_model(config, qwen3_layer), defaults=DEFAULTS)
QWEN3_VL = Family(lambda config: read_model(config, vision_language_layer))
QWEN3_MOE = Family(lambda config: read_model(config, moe_layer), Unstacked, DEFAULTS)
