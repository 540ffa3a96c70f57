"""Llama 2 and 3, and SmolLM2. The other families are told by how they differ from this one."""

from dataclasses import replace
from typing import Any

from typedraft.engine.models.config import Config, read_activation, read_heads, read_model
from typedraft.engine.models.families import Family
from typedraft.engine.models.rope import read_rope
from typedraft.engine.models.spec import AttentionSpec, LayerSpec, MlpSpec, UnsupportedError

DEFAULTS = {"head_dim": None}


def attention(config: Config, share: float | None = None, **fields: Any) -> AttentionSpec:
    """RoPE turns `share` of each head. `fields` has those of the spec that are not Llama's."""
    heads, parameters = read_heads(config), config.rope_parameters
    if share is None and parameters.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError
    fields.setdefault("rope", read_rope(config, parameters, int(heads.head_dim * (share or 1))))
    return replace(heads, **fields)


def mlp(config: Config) -> MlpSpec:
    if config.values.get("mlp_bias"):
        raise UnsupportedError
    return MlpSpec(config.intermediate_size, read_activation(config.hidden_act))


def layer(config: Config, index: int, **fields: Any) -> LayerSpec:
    return LayerSpec(index, attention(config, **fields), mlp(config))


LLAMA = Family(lambda config: read_model(config, layer), defaults=DEFAULTS)
