"""The one decoder: it builds any family's spec from its weights, on any kernel set."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from typedraft.engine.kernels.interface import (
    AnyKernels,
    Attention,
    Experts,
    Linear,
    Norm,
    Outputs,
    Pages,
    Recurrence,
    Vector,
)
from typedraft.engine.kernels.stored import dense
from typedraft.engine.models import layers
from typedraft.engine.models.layers import Output, Part, Pass, Projection, Residual, Rotary, Rows
from typedraft.engine.models.packer import Read, WeightPacker, stack_of
from typedraft.engine.models.precision import Role
from typedraft.engine.models.spec import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaNetSpec,
    LayerSpec,
    MambaSpec,
    ModelSpec,
    Rope,
)
from typedraft.engine.models.vision import Tower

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
    adapters: tuple[str, ...]
    open_tower: Callable[[], Tower] | None = None
    """Loads what turns a picture into rows."""

    def forward(self, cache: Pages, states: Pages) -> Outputs[Rows]:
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
        return Outputs(x, tuple(step.hidden_states))


class DecoderLoader:
    """A family with parts of its own overrides the method that makes their place."""

    def __init__(self, spec: ModelSpec, packer: WeightPacker) -> None:
        self.spec, self.hidden = spec, spec.hidden_size
        self.packer, self.kernels = packer, packer.kernels
        self._rotaries: dict[Rope, Rotary] = {}
        self.selecting_layer: int | None = spec.last_layer
        """In which the tokens that need no logits are dropped."""

    def load(self, tapped: Collection[int] = ()) -> Decoder:
        """`forward` also gives the input of each layer that is `tapped`, or for one past the last,
        that layer's output."""
        spec = self.spec
        if spec.last_layer + 1 in tapped:
            self.selecting_layer = None
        embedding = self._table(EMBEDDING) if spec.has_embedding else None
        parts: list[Part] = []
        if spec.picture_parts and spec.has_embedding:
            parts.append(layers.Pictures(0, spec.picture_parts))
        for layer in spec.layers:
            parts += [layers.tap] * (layer.index in tapped)
            parts += self.layer(layer)
            if layer.index + 1 < spec.picture_parts:
                parts.append(layers.Pictures(layer.index + 1, spec.picture_parts))
        if self.selecting_layer is None:
            parts += [layers.tap, layers.select]
        if spec.has_head:
            head = self._table(HEAD) if not self._is_tied() else embedding
            head = self._table(EMBEDDING) if head is None else head
            weight = self.packer.values("model.norm.weight", self.hidden) * spec.logit_scale
            norm = Norm(self.kernels.vector(weight), spec.epsilon)
            _, read = stack_of({HEAD: spec.vocab_size}, self.hidden)
            parts.append(layers.Head(norm, self.packer.adapted(head, read), spec.logit_softcap))
        fits_a_graph = not (spec.has_experts or spec.state_width)
        return Decoder(
            spec, self.kernels, embedding, tuple(parts), fits_a_graph, (*self.packer.changes,)
        )

    def _is_tied(self) -> bool:
        """Some tied models also store a copy, and some that say they are tied are not."""
        if not self.spec.tied or f"{HEAD}.weight" not in self.packer.weights:
            return self.spec.tied
        head, table = (
            dense(self.packer.matrix(name, self.spec.vocab_size, self.hidden)[:TIE_CHECK_ROWS])
            for name in (HEAD, EMBEDDING)
        )
        return np.array_equal(head, table)

    def layer(self, layer: LayerSpec) -> Iterator[Part]:
        spec, name, selects = self.spec, layer.name, layer.index == self.selecting_layer
        norm = self.norm(f"{name}.input_layernorm")
        match layer.mixer:
            case AttentionSpec() as attention:
                mixer = self._attention(layer, attention, norm)
            case ConvolutionSpec() as convolution:
                mixer = self._convolution(layer, convolution, norm)
            case DeltaNetSpec() as net:
                mixer = self._delta_net(layer, net, norm)
            case MambaSpec() as mamba:
                mixer = self._mamba(layer, mamba, norm)
            case _:
                yield from [layers.select] * selects
                yield Residual(*self.feed_forward(layer, norm), scale=spec.residual_scale)
                return
        if not (layer.mlp.width or layer.mlp.experts):
            yield Residual(*mixer, scale=spec.residual_scale, selects=selects)
            return
        norm, after_mixer, after_mlp = self.norm(f"{name}.post_attention_layernorm"), None, None
        if spec.output_norms:
            after_mixer, norm = norm, self.norm(f"{name}.pre_feedforward_layernorm")
            after_mlp = self.norm(f"{name}.post_feedforward_layernorm")
        yield Residual(*mixer, after_mixer, spec.residual_scale, selects)
        yield Residual(*self.feed_forward(layer, norm), after_mlp, spec.residual_scale)

    def _attention(self, layer: LayerSpec, spec: AttentionSpec, norm: Norm) -> tuple[Part, Output]:
        name, dim, shares = f"{layer.name}.self_attn", spec.head_dim, spec.keys_from is not None
        widths = {f"{name}.q_proj": spec.query_width}
        widths |= {f"{name}.{part}_proj": spec.key_width for part in "kv" if not shares}
        attention = Attention(
            spec.heads,
            spec.kv_heads,
            dim,
            window=spec.window,
            query_norm=self.norm(f"{name}.q_norm", dim) if spec.qk_norm else None,
            key_norm=self.norm(f"{name}.k_norm", dim) if spec.qk_norm and not shares else None,
            value_norm=Norm(self.kernels.vector(np.ones(dim)), 0) if spec.value_norm else None,
            scale=spec.scale,
            softcap=spec.softcap,
            shares_keys=shares,
            growth=spec.growth,
            growth_offset=spec.growth_offset,
            chunk=spec.chunk,
            sinks=self.packer.vector(f"{name}.sinks", spec.heads) if spec.sinks else None,
        )
        is_grouped = spec.kv_heads < spec.heads  # then the matrix is small, and errors are shared
        inner = layers.SelfAttention(
            norm,
            self.packer.linear(widths, self.hidden, "sensitive" if is_grouped else "body"),
            attention,
            self.rotary(spec.rope) if spec.rope else None,
            layer.index if spec.keys_from is None else spec.keys_from,
            self.input(f"{name}.gate_proj", spec.query_width) if spec.output_gate else None,
        )
        return inner, self.projection(f"{name}.o_proj", spec.query_width)

    def _convolution(
        self, layer: LayerSpec, spec: ConvolutionSpec, norm: Norm
    ) -> tuple[Part, Output]:
        name, width, packer = f"{layer.name}.conv", spec.cache_width, self.packer

        def thirds(*indices: int) -> Read:
            shape = f"{name}.in_proj", 3 * width, self.hidden
            return lambda matrix: [matrix(*shape)[i * width : (i + 1) * width] for i in indices]

        inner = layers.ShortConvolution(
            norm,
            packer.gated_layer(f"{name}.in_proj", thirds(0, 2)),
            packer.layer(f"{name}.in_proj", thirds(1)),
            self._taps(f"{name}.conv", width, spec.taps),
            layer.index,
        )
        return inner, self.projection(f"{name}.out_proj", width)

    def _delta_net(self, layer: LayerSpec, spec: DeltaNetSpec, norm: Norm) -> tuple[Part, Output]:
        name, heads, packer = f"{layer.name}.linear_attn", spec.value_heads, self.packer
        net = Recurrence(
            self._taps(f"{name}.conv1d", spec.channels, spec.taps),
            *(spec.key_heads, heads, spec.key_dim, spec.value_dim, spec.tiled),
            decay_rates=self.kernels.vector(np.exp(packer.values(f"{name}.A_log", heads))),
            time_bias=packer.vector(f"{name}.dt_bias", heads),
            norm=self.norm(f"{name}.norm", spec.value_dim),
        )
        gates = {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}
        inner = layers.Recurrent(
            norm,
            self.input(f"{name}.in_proj_qkv", spec.channels),
            packer.linear(gates, self.hidden, "gate"),
            self.input(f"{name}.in_proj_z", spec.value_width),
            net,
            layer.index,
        )
        return inner, self.projection(f"{name}.out_proj", spec.value_width)

    def _mamba(self, layer: LayerSpec, spec: MambaSpec, norm: Norm) -> tuple[Part, Output]:
        """Its input layer has the rows z, x, B, C and the time steps. The kernels take C, B, x."""
        name, heads, packer = f"{layer.name}.mamba", spec.value_heads, self.packer
        width, channels = spec.value_width, spec.channels
        x, b, c = np.split(np.arange(channels), [width, (width + channels) // 2])
        order, total = np.concatenate([c, b, x]), width + spec.cache_width

        def rows(part: str, indices: Any, role: Role = "body") -> Linear[Any]:
            shape = f"{name}.in_proj", total, self.hidden
            return packer.layer(f"{name} {part}", lambda matrix: [matrix(*shape)[indices]], role)

        taps = packer.values(f"{name}.conv1d.weight", channels, spec.taps)[order].T
        bias = packer.values(f"{name}.conv1d.bias", channels)[order]
        net = Recurrence(
            self.kernels.vector(taps),
            *(spec.key_heads, heads, spec.key_dim, spec.value_dim, spec.tiled),
            decay_rates=self.kernels.vector(np.exp(packer.values(f"{name}.A_log", heads))),
            time_bias=packer.vector(f"{name}.dt_bias", heads),
            norm=None,
            bias=self.kernels.vector(bias),
            skips=packer.vector(f"{name}.D", heads),
        )
        inner = layers.Recurrent(
            norm,
            rows("CBx", width + order),
            rows("time", slice(total - heads, total), "gate"),
            rows("z", slice(width)),
            net,
            layer.index,
            replace(self.norm(f"{name}.norm", width), groups=spec.key_heads),
        )
        return inner, self.projection(f"{name}.out_proj", width)

    def feed_forward(self, layer: LayerSpec, norm: Norm) -> tuple[Part, Output]:
        spec = layer.mlp
        if spec.experts and not spec.width:
            return self.experts(layer, norm), layers.unprojected
        shared, down = self.dense_mlp(layer, norm)
        if spec.experts is None:
            return shared, down
        gate_name = f"{layer.name}.mlp.shared_expert_gate"
        gate = self.input(gate_name, 1, "gate") if spec.shared_gate else None
        both = layers.SharedAndRouted(shared, down.linear, self.experts(layer, norm), gate)
        return both, layers.unprojected

    def dense_mlp(self, layer: LayerSpec, norm: Norm) -> tuple[layers.Mlp, Projection]:
        name, spec, last = f"{layer.name}.mlp", layer.mlp, self.spec.last_layer
        if spec.gated:
            gate_up = self.packer.gated_layer(*self._gate_and_up(name, spec.width))
        else:
            gate_up = self.input(f"{name}.up_proj", spec.width)
        is_outer = min(layer.index, last - layer.index) < OUTER_SHARE * last
        down = self.projection(f"{name}.down_proj", spec.width, "sensitive" if is_outer else "body")
        return layers.Mlp(norm, gate_up, spec.activation, spec.gated), down

    def experts(self, layer: LayerSpec, norm: Norm) -> layers.RoutedExperts:
        packer, spec = self.packer, layer.mlp.experts
        assert spec
        mlp, count, width = f"{layer.name}.mlp", spec.count, spec.width
        names = [f"{mlp}.experts.{index}" for index in range(count)]

        def inner(name: str) -> Any:
            if layer.mlp.gated:
                return packer.gated_table(*self._gate_and_up(name, width))
            return packer.table(*stack_of({f"{name}.up_proj": width}, self.hidden))

        def biases(width: int, *parts: str) -> Vector | None:
            if not spec.has_biases:
                return None
            each = [packer.values(f"{mlp}.experts.{x}_proj_bias", count, width) for x in parts]
            return self.kernels.vector(np.hstack(each))

        experts = Experts(
            [*map(inner, names)],
            [packer.table(*stack_of({f"{n}.down_proj": self.hidden}, width)) for n in names],
            *(spec.chosen, spec.routing, layer.mlp.activation),
            scales=None if spec.scale == 1 else self.kernels.vector(np.full(count, spec.scale)),
            choice_bias=packer.vector(f"{mlp}.expert_bias", count)
            if spec.has_choice_bias
            else None,
            gated=layer.mlp.gated,
            limit=spec.limit,
            gate_up_biases=biases(width, "gate", "up"),
            down_biases=biases(self.hidden, "down"),
        )
        router = self.input(f"{layer.name}.mlp.gate", spec.count, "gate")
        return layers.RoutedExperts(norm, norm, router, experts)

    def _gate_and_up(self, mlp: str, width: int) -> tuple[str, Read]:
        return stack_of({f"{mlp}.gate_proj": width, f"{mlp}.up_proj": width}, self.hidden)

    def rotary(self, rope: Rope) -> Rotary:
        """Layers with one RoPE get one object, so that a pass computes its angles once."""
        if rope not in self._rotaries:
            frequencies = self.kernels.vector(np.array(rope.frequencies))
            axes = self.kernels.vector(np.array(rope.axes)) if rope.axes else None
            self._rotaries[rope] = Rotary(frequencies, rope.magnitude, axes)
        return self._rotaries[rope]

    def _table(self, name: str) -> Any:
        return self.packer.table(*stack_of({name: self.spec.vocab_size}, self.hidden), "sensitive")

    def input(self, name: str, outputs: int, role: Role = "body") -> Linear[Any]:
        return self.packer.linear({name: outputs}, self.hidden, role)

    def projection(self, name: str, inputs: int, role: Role = "body") -> Projection:
        return Projection(self.packer.linear({name: self.hidden}, inputs, role))

    def _taps(self, name: str, channels: int, taps: int) -> Vector:
        return self.kernels.vector(self.packer.values(f"{name}.weight", channels, taps).T)

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Norm(self.packer.vector(f"{name}.weight", width or self.hidden), self.spec.epsilon)
