"""Llama 2 and 3, and SmolLM2. The other families are told by how they differ from this one."""

from dataclasses import replace
from typing import Any

from typedraft.engine.models.config import Config, read_heads, read_model
from typedraft.engine.models.families import Family
from typedraft.engine.models.rope import read_rope
from typedraft.engine.models.spec import LayerSpec, MlpSpec, UnsupportedError


def layer(config: Config, index: int, **attention: Any) -> LayerSpec:
    """`attention` has the fields of `AttentionSpec` that are not Llama's."""
    if config.hidden_act != "silu" or getattr(config, "mlp_bias", False):
        raise UnsupportedError
    heads = read_heads(config)
    attention.setdefault("rope", read_rope(config.rope_parameters, heads.head_dim))
    return LayerSpec(index, replace(heads, **attention), MlpSpec(config.intermediate_size))


LLAMA = Family(lambda config: read_model(config, layer))
