"""Tensor and pipeline parallelism, as three transforms: of the spec, the weights and the decoder.

A stage is a run of layers. A stage's ranks share out its KV heads and its MLP columns, so each
computes a term of every output projection, and the terms are summed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from typedraft.decoding.errors import ConfigError
from typedraft.engine.kernels.stored import Stored, columns
from typedraft.engine.models.decoder import Decoder
from typedraft.engine.models.layers import Output, Part, Pass, Pictures, Residual, Rows
from typedraft.engine.models.spec import AttentionSpec, LayerSpec, ModelSpec
from typedraft.engine.models.weights.source import Weights

Collective: TypeAlias = Callable[[Any], object]
"""Takes a torch tensor."""


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1
    stage: int = 0
    stages: int = 1
    receive: Collective | None = None
    """Fills in the input of the first layer: from the stage before, or from the first rank."""
    all_reduce: Collective | None = None
    """Sums over the stage's ranks."""
    send: Collective | None = None

    @property
    def has_head(self) -> bool:
        return self.rank == 0 and self.stage == self.stages - 1

    def spec(self, whole: ModelSpec) -> ModelSpec:
        own = _share(len(whole.layers), self.stage, self.stages)
        return replace(
            whole,
            layers=tuple(map(self._layer, whole.layers[own.start : own.stop])),
            has_embedding=self.rank == self.stage == 0,
            has_head=self.has_head,
        )

    def weights(self, whole: Weights, spec: ModelSpec) -> Weights:
        """`spec` is the whole model's."""
        if self.ranks == 1:
            return whole
        cuts = {name: cut for layer in spec.layers for name, cut in self._cuts(layer).items()}
        return _CutWeights(whole, cuts, adds_biases=self.rank == 0)

    def link(self, decoder: Decoder) -> Decoder:
        parts = [*map(self._summed, decoder.parts)]
        if self.receive:
            # The other ranks get the embeddings with the pictures in them.
            parts.insert(1 if isinstance(parts[0], Pictures) else 0, _Exchange(self.receive))
        if self.send:
            parts.append(_Exchange(self.send))
        fits_a_graph = decoder.fits_a_graph and self.ranks == self.stages == 1
        return replace(decoder, parts=tuple(parts), fits_a_graph=fits_a_graph)

    def _layer(self, layer: LayerSpec) -> LayerSpec:
        if self.ranks == 1:
            return layer
        attention, mlp = layer.mixer, layer.mlp
        assert isinstance(attention, AttentionSpec)
        kv_heads = self._own(attention.kv_heads)
        heads = attention.heads // attention.kv_heads * kv_heads
        experts = mlp.experts and replace(mlp.experts, width=self._own(mlp.experts.width))
        return replace(
            layer,
            mixer=replace(attention, heads=heads, kv_heads=kv_heads),
            mlp=replace(mlp, width=self._own(mlp.width), experts=experts),
        )

    def _own(self, units: int) -> int:
        return len(_share(units, self.rank, self.ranks))

    def _cuts(self, layer: LayerSpec) -> "dict[str, _Cut]":
        def cut(axis: int, size: int, units: int) -> _Cut:
            own, unit = _share(units, self.rank, self.ranks), size // units
            return _Cut(axis, size, own.start * unit)

        attention, experts = layer.mixer, layer.mlp.experts
        assert isinstance(attention, AttentionSpec)
        cuts = {
            "self_attn.q_proj": cut(OUTPUTS, attention.query_width, attention.kv_heads),
            "self_attn.k_proj": cut(OUTPUTS, attention.key_width, attention.kv_heads),
            "self_attn.v_proj": cut(OUTPUTS, attention.key_width, attention.kv_heads),
            "self_attn.o_proj": cut(INPUTS, attention.query_width, attention.kv_heads),
        }
        width = experts.width if experts else layer.mlp.width
        for mlp in [f"mlp.experts.{n}" for n in range(experts.count)] if experts else ["mlp"]:
            cuts[f"{mlp}.gate_proj"] = cuts[f"{mlp}.up_proj"] = cut(OUTPUTS, width, width)
            cuts[f"{mlp}.down_proj"] = cut(INPUTS, width, width)
        return {f"{layer.name}.{name}": each for name, each in cuts.items()}

    def _summed(self, part: Part) -> Part:
        if self.all_reduce and isinstance(part, Residual):
            return replace(part, output=_Summed(part.output, self.all_reduce, self.rank == 0))
        return part


WHOLE = Shard()
OUTPUTS, INPUTS = 0, 1
"""The axes of a matrix."""


def check_split(spec: ModelSpec, ranks: int, stages: int) -> None:
    kv_heads = min((attention.kv_heads for attention in spec.attentions), default=1)
    if ranks > kv_heads or stages > len(spec.layers):
        raise ConfigError(
            f"The model has {kv_heads} KV heads and {len(spec.layers)} layers, which bound "
            "tensor_parallel_size and pipeline_parallel_size."
        )
    if spec.layer_input_width or any(each.keys_from is not None for each in spec.attentions):
        raise ConfigError(
            "A model whose layers share keys or embeddings cannot be split over ranks."
        )
    has_shared_experts = any(layer.mlp.experts and layer.mlp.width for layer in spec.layers)
    has_sinks = any(each.sinks for each in spec.attentions)
    if ranks > 1 and (not spec.only_attends or has_shared_experts or has_sinks):
        raise ConfigError(
            "tensor_parallel_size cannot split convolutions, recurrent layers, sinks or shared "
            "experts. Use pipeline_parallel_size."
        )


def _share(total: int, index: int, parts: int) -> range:
    """Shares may be uneven. The first is never the larger, since it holds the embedding too."""
    return range(total * index // parts, total * (index + 1) // parts)


class _Cut(NamedTuple):
    axis: int
    whole_size: int
    start: int


@dataclass(frozen=True)
class _CutWeights:
    whole: Weights
    cuts: dict[str, _Cut]
    """By the name of the linear layer."""
    adds_biases: bool
    """Where the ranks' results are summed, only one of them may."""

    def __contains__(self, name: str) -> bool:
        layer, _, kind = name.rpartition(".")
        is_summed = layer in self.cuts and self.cuts[layer].axis == INPUTS
        return name in self.whole and (self.adds_biases or not (is_summed and kind == "bias"))

    def tensor(self, name: str, *shape: int) -> Stored:
        cut = self.cuts.get(name.rpartition(".")[0])
        if cut is None or cut.axis >= len(shape):
            return self.whole.tensor(name, *shape)
        whole_shape = (*shape[: cut.axis], cut.whole_size, *shape[cut.axis + 1 :])
        whole = self.whole.tensor(name, *whole_shape)
        if cut.axis == OUTPUTS:
            return whole[cut.start : cut.start + shape[OUTPUTS]]
        return columns(whole, cut.start, shape[INPUTS])


@dataclass(frozen=True)
class _Summed:
    term: Output
    all_reduce: Collective
    adds_residual: bool

    def __call__(self, step: Pass, x: Rows, residual: Rows | None) -> Rows:
        term = self.term(step, x, residual if self.adds_residual else None)
        return step.kernels.exchange(term, self.all_reduce)


@dataclass(frozen=True)
class _Exchange:
    collective: Collective

    def __call__(self, step: Pass, x: Rows) -> Rows:
        return step.kernels.exchange(x, self.collective)
