"""Qwen3.5: gated delta nets in three layers of four, and a gate after attention in the fourth."""

from collections.abc import Callable
from functools import partial

import numpy as np

from typedraft.engine.models.config import Config, read_activation, read_model
from typedraft.engine.models.families import Family, llama, qwen
from typedraft.engine.models.spec import (
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    UnsupportedError,
)
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Mapped, Renamed, RowsOf, Unfused, Unstacked

ROTARY_SHARE = 0.25


def layer(mlp: Callable[[Config], MlpSpec], config: Config, index: int) -> LayerSpec:
    if config.layer_types[index] != "linear_attention":
        share = config.rope_parameters.get("partial_rotary_factor", ROTARY_SHARE)
        attention = llama.attention(config, share, qk_norm=True, output_gate=True)
        return LayerSpec(index, qwen.with_three_axes(config, attention, [11, 11, 10]), mlp(config))
    if config.hidden_act != "silu":
        raise UnsupportedError
    net = DeltaNetSpec(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
        tiled=config.values.get("tiled_value_heads", False),
    )
    return LayerSpec(index, net, mlp(config))


def mixture(config: Config) -> MlpSpec:
    count = config.values.get("num_local_experts") or config.num_experts
    experts = ExpertsSpec(count, config.num_experts_per_tok, config.moe_intermediate_size)
    width = config.shared_expert_intermediate_size
    return MlpSpec(width, read_activation(config.hidden_act), experts, shared_gate=True)


def weights(source: Weights, spec: ModelSpec) -> Weights:
    """Norms are stored less 1, and each head's gate follows its query."""
    source = Mapped(source, r"(?<!linear_attn\.)norm\.weight$", lambda values: values + 1)
    shared = {f"mlp.{n}_proj": f"mlp.shared_expert.{n}_proj" for n in ("gate", "up", "down")}
    source = Unstacked(Renamed(source, shared), spec)
    for attention in spec.attentions[:1]:
        total = 2 * attention.query_width
        queries, gates = np.arange(total).reshape(attention.heads, 2, -1).swapaxes(0, 1)
        parts = {"self_attn.q_proj": queries, "self_attn.gate_proj": gates}
        source = Unfused(
            source,
            {name: RowsOf("self_attn.q_proj", total, rows.ravel()) for name, rows in parts.items()},
        )
    return source


QWEN3_5 = Family(lambda config: read_model(config, partial(layer, llama.mlp)), weights)
QWEN3_5_MOE = Family(lambda config: read_model(config, partial(layer, mixture)), weights)
