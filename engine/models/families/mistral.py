"""Mistral is Llama with a sliding window. Mixtral has experts. Ministral 3 scales queries."""

from dataclasses import replace
from typing import Any

from typedraft.engine.models.config import Config, read_model, read_window
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.rope import ORIGINAL
from typedraft.engine.models.spec import ExpertsSpec, LayerSpec, ModelSpec
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Renamed, Unstacked

DEFAULTS = {**llama.DEFAULTS, "layer_types": None}


def layer(config: Config, index: int, **fields: Any) -> LayerSpec:
    return llama.layer(config, index, window=read_window(config, index), **fields)


def ministral_layer(config: Config, index: int) -> LayerSpec:
    rope = config.rope_parameters
    return layer(config, index, growth=(rope["llama_4_scaling_beta"], rope[ORIGINAL]))


def mixtral_layer(config: Config, index: int) -> LayerSpec:
    dense = layer(config, index)
    experts = ExpertsSpec(config.num_local_experts, config.num_experts_per_tok, dense.mlp.width)
    return replace(dense, mlp=replace(dense.mlp, width=0, experts=experts))


def mixtral_weights(weights: Weights, spec: ModelSpec) -> Weights:
    names = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    return Unstacked(Renamed(weights, names), spec)


MISTRAL = Family(lambda config: read_model(config, layer), defaults=DEFAULTS)
MINISTRAL3 = Family(
    lambda config: read_model(config, ministral_layer), defaults={"layer_types": None}
)
MIXTRAL = Family(lambda config: read_model(config, mixtral_layer), mixtral_weights, DEFAULTS)
