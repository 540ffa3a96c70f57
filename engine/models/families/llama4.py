"""Llama 4: attention in chunks with RoPE, and in every fourth layer over all with none. An expert's
weight is applied to its input, and every token also passes a shared expert."""

import re
from dataclasses import dataclass, replace

import numpy as np

from typedraft.engine.kernels.interface import Routing
from typedraft.engine.kernels.stored import Stored
from typedraft.engine.models.config import Config, read_heads, read_model
from typedraft.engine.models.families import Family, llama
from typedraft.engine.models.spec import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Renamed, UnstackedByColumns

NAMES = {".mlp.gate.": ".mlp.router.", ".mlp.": ".feed_forward."}
SHARED = {
    f"feed_forward.{part}_proj": f"feed_forward.shared_expert.{part}_proj"
    for part in ("gate", "up", "down")
}
ROUTING = Routing(sigmoid=True, renormalise=False, weighs_inputs=True)


def _listed(config: Config, name: str) -> list[int]:
    """Real configs have an empty list where they mean transformers' default."""
    listed: list[int] = config.values.get(name) or config.completed(name)
    return listed


def attention(config: Config, index: int) -> AttentionSpec:
    is_chunked = config.layer_types[index] == "chunked_attention"
    chunk = config.attention_chunk_size if is_chunked else None
    if _listed(config, "no_rope_layers")[index]:  # despite its name, it marks those with RoPE
        return llama.attention(config, qk_norm=config.use_qk_norm, chunk=chunk)
    growth = (config.attn_scale, config.floor_scale) if config.attn_temperature_tuning else None
    return replace(read_heads(config), chunk=chunk, growth=growth, growth_offset=1)


def mlp(config: Config, index: int) -> MlpSpec:
    dense = llama.mlp(config)
    if index not in _listed(config, "moe_layers"):
        return replace(dense, width=config.intermediate_size_mlp)
    count, chosen = config.num_local_experts, config.num_experts_per_tok
    return replace(dense, experts=ExpertsSpec(count, chosen, dense.width, ROUTING))


def layer(config: Config, index: int) -> LayerSpec:
    return LayerSpec(index, attention(config, index), mlp(config, index))


@dataclass(frozen=True)
class Heads:
    """Its RoPE turns neighbouring dimensions together, and its heads' norms have no weights."""

    source: Weights
    head_dim: int

    def __contains__(self, name: str) -> bool:
        return name in self.source

    def tensor(self, name: str, *shape: int) -> Stored:
        if re.search(r"\.[qk]_norm\.", name):
            return np.ones(shape, np.float32)
        found = self.source.tensor(name, *shape)
        if not re.search(r"\.[qk]_proj\.", name):
            return found
        return found[np.arange(shape[0]).reshape(-1, self.head_dim // 2, 2).swapaxes(1, 2).ravel()]


def weights(source: Weights, spec: ModelSpec) -> Weights:
    source = UnstackedByColumns(Renamed(Renamed(source, SHARED), NAMES), spec)
    return Heads(source, spec.attentions[0].head_dim)


LLAMA4 = Family(lambda config: read_model(config, layer), weights)
