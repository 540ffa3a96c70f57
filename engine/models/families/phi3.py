"""Phi-3 and Phi-4: Mistral with fused weights, and RoPE on a part of each head."""

from typedraft.engine.models.config import Config, read_model
from typedraft.engine.models.families import Family, mistral
from typedraft.engine.models.spec import LayerSpec, ModelSpec
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Unfused, side_by_side


def layer(config: Config, index: int) -> LayerSpec:
    return mistral.layer(
        config, index, share=config.rope_parameters.get("partial_rotary_factor", 1)
    )


def weights(source: Weights, spec: ModelSpec) -> Weights:
    queries, keys = spec.attentions[0].query_width, spec.attentions[0].key_width
    width = spec.layers[0].mlp.width
    return Unfused(
        source,
        side_by_side("qkv_proj", {"q_proj": queries, "k_proj": keys, "v_proj": keys})
        | side_by_side("gate_up_proj", {"gate_proj": width, "up_proj": width}),
    )


PHI3 = Family(lambda config: read_model(config, layer), weights, mistral.DEFAULTS)
