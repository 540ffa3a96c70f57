"""The one decoder: it builds any family's spec from its weights, on any kernel set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from typedraft.engine.kernels.interface import (
    AnyKernels,
    Attention,
    DeltaNet,
    Experts,
    Linear,
    Norm,
    Pages,
    Precision,
    Vector,
)
from typedraft.engine.kernels.stored import Stored, columns, dense
from typedraft.engine.models import layers
from typedraft.engine.models.layers import Output, Part, Pass, Projection, Residual, Rotary, Rows
from typedraft.engine.models.packer import WeightPacker
from typedraft.engine.models.spec import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    ModelSpec,
    Rope,
)

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
TIE_CHECK_ROWS = 64
OUTER_SHARE = 1 / 8
"""Of the layers, at each end. Their MLPs write the largest values."""


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    kernels: AnyKernels
    embedding: Any | None
    """With none, the first part fills in the rows."""
    parts: tuple[Part, ...]
    fits_a_graph: bool
    """Whether a CUDA graph can record all that `forward` does."""

    def forward(self, cache: Pages, states: Pages) -> Rows:
        kernels, spec = self.kernels, self.spec
        if self.embedding is None:
            x = kernels.empty(spec.hidden_size)
        elif spec.embedding_scale == 1:
            x = kernels.embed(self.embedding)
        else:
            x = kernels.add(kernels.embed(self.embedding), scale=spec.embedding_scale)
        step = Pass(kernels, spec.split_cache(cache), spec.split_states(states), x)
        for part in self.parts:
            x = part(step, x)
        return x


class DecoderLoader:
    def __init__(self, spec: ModelSpec, packer: WeightPacker) -> None:
        self._spec, self._hidden = spec, spec.hidden_size
        self._packer, self._kernels = packer, packer.kernels
        self._rotaries: dict[Rope, Rotary] = {}
        self._fine_precision: Precision = "int5" if packer.precision == "int4" else packer.precision
        """For the few weights whose errors cost the most perplexity."""
        self._gate_precision: Precision = "exact" if packer.precision == "exact" else "fast"

    def load(self) -> Decoder:
        spec = self._spec
        embedding = self._table(EMBEDDING) if spec.has_embedding else None
        parts = [part for layer in spec.layers for part in self._layer(layer)]
        if spec.has_head:
            head = self._table(HEAD) if not self._is_tied() else embedding
            head = self._table(EMBEDDING) if head is None else head
            weight = self._packer.values("model.norm.weight", self._hidden) * spec.logit_scale
            norm = Norm(self._kernels.vector(weight), spec.epsilon)
            parts.append(layers.Head(norm, head, spec.logit_softcap))
        fits_a_graph = not (spec.has_experts or spec.state_width)
        return Decoder(spec, self._kernels, embedding, tuple(parts), fits_a_graph)

    def _is_tied(self) -> bool:
        """Some tied models also store a copy, and some that say they are tied are not."""
        if not self._spec.tied or f"{HEAD}.weight" not in self._packer.weights:
            return self._spec.tied
        head, table = (
            dense(self._packer.matrix(name, self._spec.vocab_size, self._hidden)[:TIE_CHECK_ROWS])
            for name in (HEAD, EMBEDDING)
        )
        return np.array_equal(head, table)

    def _layer(self, layer: LayerSpec) -> Iterator[Part]:
        spec, name = self._spec, layer.name
        norm = self._norm(f"{name}.input_layernorm")
        match layer.mixer:
            case AttentionSpec() as attention:
                mixer = self._attention(layer, attention, norm)
            case ConvolutionSpec() as convolution:
                mixer = self._convolution(layer, convolution, norm)
            case DeltaNetSpec() as net:
                mixer = self._delta_net(layer, net, norm)
        norm, after_mixer, after_mlp = self._norm(f"{name}.post_attention_layernorm"), None, None
        if spec.output_norms:
            after_mixer, norm = norm, self._norm(f"{name}.pre_feedforward_layernorm")
            after_mlp = self._norm(f"{name}.post_feedforward_layernorm")
        yield Residual(*mixer, after_mixer, spec.residual_scale, layer.index == spec.last_layer)
        yield Residual(*self._feed_forward(layer, norm), after_mlp, spec.residual_scale)
        if spec.layer_input_width:
            yield self._layer_input(layer)
        if f"{name}.layer_scalar" in self._packer.weights:
            yield layers.Scale(self._packer.values(f"{name}.layer_scalar", 1).item())

    def _attention(self, layer: LayerSpec, spec: AttentionSpec, norm: Norm) -> tuple[Part, Output]:
        name, dim, shares = f"{layer.name}.self_attn", spec.head_dim, spec.keys_from is not None
        widths = {f"{name}.q_proj": spec.query_width}
        widths |= {f"{name}.{part}_proj": spec.key_width for part in "kv" if not shares}
        attention = Attention(
            spec.heads,
            spec.kv_heads,
            dim,
            window=spec.window,
            query_norm=self._norm(f"{name}.q_norm", dim) if spec.qk_norm else None,
            key_norm=self._norm(f"{name}.k_norm", dim) if spec.qk_norm and not shares else None,
            value_norm=Norm(self._kernels.vector(np.ones(dim)), 0) if spec.value_norm else None,
            scale=spec.scale,
            softcap=spec.softcap,
            shares_keys=shares,
            growth=spec.growth,
        )
        is_grouped = spec.kv_heads < spec.heads  # then the matrix is small, and errors are shared
        inner = layers.SelfAttention(
            norm,
            self._packer.linear(widths, self._hidden, self._fine_precision if is_grouped else None),
            attention,
            self._rotary(spec.rope) if spec.rope else None,
            layer.index if spec.keys_from is None else spec.keys_from,
            self._input(f"{name}.gate_proj", spec.query_width) if spec.output_gate else None,
        )
        return inner, self._projection(f"{name}.o_proj", spec.query_width)

    def _convolution(
        self, layer: LayerSpec, spec: ConvolutionSpec, norm: Norm
    ) -> tuple[Part, Output]:
        name, width, packer = f"{layer.name}.conv", spec.cache_width, self._packer

        def thirds(*indices: int) -> list[Stored]:
            whole = packer.matrix(f"{name}.in_proj", 3 * width, self._hidden)
            return [whole[index * width : (index + 1) * width] for index in indices]

        inner = layers.ShortConvolution(
            norm,
            packer.pack_gated(f"{name}.in_proj", lambda: thirds(0, 2)),
            Linear(packer.pack(f"{name}.in_proj", lambda: thirds(1))),
            self._taps(f"{name}.conv", width, spec.taps),
            layer.index,
        )
        return inner, self._projection(f"{name}.out_proj", width)

    def _delta_net(self, layer: LayerSpec, spec: DeltaNetSpec, norm: Norm) -> tuple[Part, Output]:
        name, heads, packer = f"{layer.name}.linear_attn", spec.value_heads, self._packer
        net = DeltaNet(
            self._taps(f"{name}.conv1d", spec.channels, spec.taps),
            *(spec.key_heads, heads, spec.key_dim, spec.value_dim, spec.tiled),
            decay_rates=self._kernels.vector(np.exp(packer.values(f"{name}.A_log", heads))),
            time_bias=packer.vector(f"{name}.dt_bias", heads),
            norm=self._norm(f"{name}.norm", spec.value_dim),
        )
        gates = {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}
        inner = layers.GatedDeltaNet(
            norm,
            self._input(f"{name}.in_proj_qkv", spec.channels),
            packer.linear(gates, self._hidden, self._gate_precision),
            self._input(f"{name}.in_proj_z", spec.value_width),
            net,
            layer.index,
        )
        return inner, self._projection(f"{name}.out_proj", spec.value_width)

    def _feed_forward(self, layer: LayerSpec, norm: Norm) -> tuple[Part, Output]:
        name, spec = f"{layer.name}.mlp", layer.mlp
        if spec.experts and not spec.width:
            return self._experts(layer, spec.experts, norm), layers.unprojected
        gate_up = self._packer.gated(name, spec.width, self._hidden)
        dense_mlp = layers.GatedMlp(norm, gate_up, spec.activation)
        last = self._spec.last_layer
        is_outer = min(layer.index, last - layer.index) < OUTER_SHARE * last
        precision = self._fine_precision if is_outer else None
        down = self._projection(f"{name}.down_proj", spec.width, precision)
        if spec.experts is None:
            return dense_mlp, down
        fields: dict[str, Any] = {}
        if self._spec.output_norms:
            fields["shared_norm"] = self._norm(f"{layer.name}.post_feedforward_layernorm_1")
            fields["routed_norm"] = self._norm(f"{layer.name}.post_feedforward_layernorm_2")
            norm = self._norm(f"{layer.name}.pre_feedforward_layernorm_2")
        else:
            fields["gate"] = self._input(f"{name}.shared_expert_gate", 1, self._gate_precision)
        routed = self._experts(layer, spec.experts, norm)
        return layers.SharedAndRouted(dense_mlp, down.linear, routed, **fields), layers.unprojected

    def _experts(self, layer: LayerSpec, spec: ExpertsSpec, norm: Norm) -> layers.RoutedExperts:
        packer, hidden, router_norm, scales = self._packer, self._hidden, norm, None
        if f"{layer.name}.router.scale" in packer.weights:
            weight = packer.values(f"{layer.name}.router.scale", hidden) * hidden**-0.5
            router_norm = Norm(self._kernels.vector(weight), self._spec.epsilon)
            scales = packer.vector(f"{layer.name}.router.per_expert_scale", spec.count)
        names = [f"{layer.name}.mlp.experts.{index}" for index in range(spec.count)]
        experts = Experts(
            [packer.gated(name, spec.width, hidden) for name in names],
            [packer.linear({f"{name}.down_proj": hidden}, spec.width).matrix for name in names],
            *(spec.chosen, spec.renormalise, layer.mlp.activation, scales),
        )
        router = self._input(f"{layer.name}.mlp.gate", spec.count, self._gate_precision)
        return layers.RoutedExperts(norm, router_norm, router, experts)

    def _layer_input(self, layer: LayerSpec) -> Residual:
        """Two weights of the whole model hold a share for each layer."""
        spec, packer, name = self._spec, self._packer, layer.name
        width = spec.layer_input_width
        first, total = layer.index * width, (spec.last_layer + 1) * width

        def table() -> list[Stored]:
            whole = packer.matrix("model.embed_tokens_per_layer", spec.vocab_size, total)
            return [columns(whole, first, width)]

        def projection() -> list[Stored]:
            whole = packer.matrix("model.per_layer_model_projection", total, self._hidden)
            return [whole[first : first + width]]

        # The projection is to be divided by sqrt(hidden_size), which only the norm's epsilon feels.
        weight = packer.vector("model.per_layer_projection_norm.weight", width)
        inner = layers.LayerInput(
            packer.pack(f"{name}.embed_tokens", table, self._fine_precision),
            width**0.5,
            Linear(packer.pack(f"{name}.embedding_projection", projection, self._gate_precision)),
            Norm(weight, spec.epsilon * self._hidden),
            self._input(f"{name}.per_layer_input_gate", width),
            layer.mlp.activation,
            is_selected=layer.index == spec.last_layer,
        )
        output = self._projection(f"{name}.per_layer_projection", width)
        return Residual(inner, output, self._norm(f"{name}.post_per_layer_input_norm"))

    def _rotary(self, rope: Rope) -> Rotary:
        """Layers with one RoPE get one object, so that a pass computes its angles once."""
        if rope not in self._rotaries:
            frequencies = self._kernels.vector(np.array(rope.frequencies))
            self._rotaries[rope] = Rotary(frequencies, rope.magnitude)
        return self._rotaries[rope]

    def _table(self, name: str) -> Any:
        return self._input(name, self._spec.vocab_size, self._fine_precision).matrix

    def _input(self, name: str, outputs: int, precision: Precision | None = None) -> Linear[Any]:
        return self._packer.linear({name: outputs}, self._hidden, precision)

    def _projection(self, name: str, inputs: int, precision: Precision | None = None) -> Projection:
        return Projection(self._packer.linear({name: self._hidden}, inputs, precision))

    def _taps(self, name: str, channels: int, taps: int) -> Vector:
        return self._kernels.vector(self._packer.values(f"{name}.weight", channels, taps).T)

    def _norm(self, name: str, width: int | None = None) -> Norm:
        return Norm(
            self._packer.vector(f"{name}.weight", width or self._hidden), self._spec.epsilon
        )
