"""Gemma 4: wider heads in global layers, late layers that read earlier ones' keys, an embedding
for each layer, and in some models experts beside the MLP."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from typedraft.engine.kernels.interface import Activation, Linear, Norm
from typedraft.engine.kernels.stored import columns
from typedraft.engine.models import layers
from typedraft.engine.models.config import Config, read_activation, read_heads, read_window
from typedraft.engine.models.decoder import DecoderLoader
from typedraft.engine.models.families import Family, gemma
from typedraft.engine.models.layers import Output, Part, Pass, Residual, Rows
from typedraft.engine.models.rope import read_rope
from typedraft.engine.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    UnsupportedError,
)
from typedraft.engine.models.weights.source import Weights
from typedraft.engine.models.weights.transforms import Renamed, Unstacked

GLOBAL_HEAD_DIM = 512


def heads_of(config: Config, index: int) -> AttentionSpec:
    heads, values = read_heads(config), config.values
    if "per_layer_config" in values:
        own = {int(key): each for key, each in values["per_layer_config"].items()}.get(index, {})
    elif config.layer_types[index] == "full_attention":
        own = {"head_dim": values.get("global_head_dim", GLOBAL_HEAD_DIM)}
        if config.attention_k_eq_v:
            own["num_key_value_heads"] = values.get("num_global_key_value_heads")
    else:
        own = {}
    return replace(
        heads,
        head_dim=own.get("head_dim") or heads.head_dim,
        kv_heads=own.get("num_key_value_heads") or heads.kv_heads,
    )


def layer(config: Config, index: int) -> LayerSpec:
    heads, kinds = heads_of(config, index), config.layer_types
    with_own_keys = range(config.num_hidden_layers - config.num_kv_shared_layers)
    shares = index not in with_own_keys
    attention = replace(
        heads,
        rope=read_rope(config, config.rope_parameters[kinds[index]], heads.head_dim),
        window=read_window(config, index),
        qk_norm=True,
        value_norm=True,
        scale=1.0,
        keys_from=max(i for i in with_own_keys if kinds[i] == kinds[index]) if shares else None,
    )
    width = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
    experts = None
    if config.enable_moe_block:
        experts = ExpertsSpec(
            config.num_experts, config.top_k_experts, config.moe_intermediate_size
        )
    return LayerSpec(
        index, attention, MlpSpec(width, read_activation(config.hidden_activation), experts)
    )


def model(config: Config) -> ModelSpec:
    width = config.hidden_size_per_layer_input
    if width and config.vocab_size_per_layer_input != config.vocab_size:
        raise UnsupportedError
    return gemma.model(config, layer, layer_input_width=width)


def weights(source: Weights, spec: ModelSpec) -> Weights:
    """Where a layer has no projection for its values, that of its keys serves."""
    names = {"v_proj": "k_proj", "mlp.gate.": "router.proj.", "mlp.experts.": "experts."}
    return Unstacked(Renamed(source, names), spec)


@dataclass(frozen=True)
class Scale:
    factor: float

    def __call__(self, step: Pass, x: Rows) -> Rows:
        return step.kernels.add(x, scale=self.factor)


@dataclass(frozen=True)
class LayerInput:
    """A layer's own embedding of the token, averaged with a projection of the first, and gated."""

    table: Any
    table_scale: float
    projection: Linear[Any]
    norm: Norm
    gate: Linear[Any]
    activation: Activation
    is_selected: bool

    def __call__(self, step: Pass, x: Rows) -> Rows:
        k, half = step.kernels, 0.5**0.5
        own, first = k.embed(self.table), step.embeddings
        if self.is_selected:
            own, first = k.select(own), k.select(first)
        own = k.add(own, scale=self.table_scale * half)
        own = k.add(k.linear(first, self.projection), norm=self.norm, scale=half, residual=own)
        return k.multiply(own, k.linear(x, self.gate), self.activation)


class Loader(DecoderLoader):
    def layer(self, layer: LayerSpec) -> Iterator[Part]:
        yield from super().layer(layer)
        if self.spec.layer_input_width:
            yield self._layer_input(layer)
        if (scalar := f"{layer.name}.layer_scalar") in self.packer.weights:
            yield Scale(self.packer.values(scalar, 1).item())

    def feed_forward(self, layer: LayerSpec, norm: Norm) -> tuple[Part, Output]:
        if layer.mlp.experts is None:
            return super().feed_forward(layer, norm)
        name, packer = layer.name, self.packer
        shared, down = self.dense_mlp(layer, norm)
        routed = self.experts(layer, self.norm(f"{name}.pre_feedforward_layernorm_2"))
        weight = packer.values(f"{name}.router.scale", self.hidden) * self.hidden**-0.5
        scales = packer.vector(f"{name}.router.per_expert_scale", layer.mlp.experts.count)
        routed = replace(
            routed,
            router_norm=Norm(self.kernels.vector(weight), self.spec.epsilon),
            experts=replace(routed.experts, scales=scales),
        )
        norms = (self.norm(f"{name}.post_feedforward_layernorm_{n}") for n in (1, 2))
        return layers.SharedAndRouted(shared, down.linear, routed, None, *norms), layers.unprojected

    def _layer_input(self, layer: LayerSpec) -> Residual:
        """Two weights of the whole model hold a share for each layer."""
        spec, packer, name = self.spec, self.packer, layer.name
        width = spec.layer_input_width
        first, total = layer.index * width, (spec.last_layer + 1) * width
        tables = "model.embed_tokens_per_layer", spec.vocab_size, total
        projections = "model.per_layer_model_projection", total, self.hidden
        # The projection is to be divided by sqrt(hidden_size), which only the norm's epsilon feels.
        weight = packer.vector("model.per_layer_projection_norm.weight", width)
        inner = LayerInput(
            packer.table(
                f"{name}.embed_tokens",
                lambda matrix: [columns(matrix(*tables), first, width)],
                "sensitive",
            ),
            width**0.5,
            packer.layer(
                f"{name}.embedding_projection",
                lambda matrix: [matrix(*projections)[first : first + width]],
                "gate",
            ),
            Norm(weight, spec.epsilon * self.hidden),
            self.input(f"{name}.per_layer_input_gate", width),
            layer.mlp.activation,
            is_selected=layer.index == self.selecting_layer,
        )
        output = self.projection(f"{name}.per_layer_projection", width)
        return Residual(inner, output, self.norm(f"{name}.post_per_layer_input_norm"))


GEMMA4 = Family(model, weights, outgrows_float16=True, loader=Loader)
GEMMA4_UNIFIED = replace(
    GEMMA4, defaults={"enable_moe_block": False, "hidden_size_per_layer_input": 0}
)
