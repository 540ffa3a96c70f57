"""What a model computes, layer by layer, with no weights."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.interface import Activation, Pages, Routing


class UnsupportedError(Exception):
    """The config asks for something that the decoder lacks, so transformers' code has to run it."""


def refusal(name: str, reason: str) -> ModelError:
    return ModelError(f"Cannot run {name!r}: {reason}.")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """In radians for each position. Each turns one pair of a head's first dimensions."""
    magnitude: float = 1.0
    axes: tuple[int, ...] | None = None
    """For each frequency, whether it takes a picture's time, row or column as the position."""


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    window: int | None = None
    qk_norm: bool = False
    value_norm: bool = False
    scale: float | None = None
    """Of the scores. By default, 1 / sqrt(head_dim)."""
    softcap: float | None = None
    growth: tuple[float, int] | None = None
    """(rate, period): a query is multiplied by 1 + rate * log(1 + position // period)."""
    growth_offset: int = 0
    """Added to the position there."""
    chunk: int | None = None
    """A query sees only its own chunk of so many positions."""
    sinks: bool = False
    output_gate: bool = False
    keys_from: int | None = None
    """The earlier layer whose keys and values it reads, if it has none of its own."""

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def cache_width(self) -> int:
        """The values that the paged cache holds for each token."""
        return 2 * self.key_width if self.keys_from is None else 0

    @property
    def weight_rows(self) -> int:
        """How many weights a token meets, in rows of the hidden size."""
        return (2 + self.output_gate) * self.query_width + self.cache_width


@dataclass(frozen=True)
class ConvolutionSpec:
    """A short convolution, with a gate before it and one after."""

    cache_width: int
    taps: int

    @property
    def weight_rows(self) -> int:
        return 4 * self.cache_width


@dataclass(frozen=True)
class RecurrentSpec:
    """Heads that each carry a state of [key_dim, value_dim], behind a short convolution."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    tiled: bool = False
    """Whether value head h reads key head h % key_heads, as GGUF files order a delta net's."""
    gates_per_head: ClassVar[int]

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def cache_width(self) -> int:
        return self.channels + self.gates_per_head * self.value_heads

    @property
    def weight_rows(self) -> int:
        return self.cache_width + 2 * self.value_width


class DeltaNetSpec(RecurrentSpec):
    gates_per_head = 2


class MambaSpec(RecurrentSpec):
    """Mamba-2. Its groups are the key heads, and its state size is their dimension."""

    gates_per_head = 1


@dataclass(frozen=True)
class NoMixer:
    """Of a layer that is only an MLP."""

    cache_width: ClassVar[int] = 0
    weight_rows: ClassVar[int] = 0


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    chosen: int
    width: int
    routing: Routing = Routing()  # noqa: RUF009 (frozen)
    scale: float = 1.0
    """Of each chosen expert's weight."""
    has_choice_bias: bool = False
    has_biases: bool = False
    limit: float = 0.0
    """Of a clamped gate."""

    def width_read(self, tokens: float) -> float:
        """Of the experts that so many tokens are expected to choose between them."""
        missed: float = (1 - self.chosen / self.count) ** tokens
        return self.width * self.count * (1 - missed)


@dataclass(frozen=True)
class MlpSpec:
    width: int
    """Of the MLP that every token passes. It is 0 if there is none."""
    activation: Activation = "silu"
    experts: ExpertsSpec | None = None
    gated: bool = True
    shared_gate: bool = False
    """Whether the MLP beside the experts has a gate of its own."""

    def weight_rows(self, tokens: float) -> float:
        routed = self.experts.width_read(tokens) if self.experts else 0
        return (2 + self.gated) * (self.width + routed)


@dataclass(frozen=True)
class LayerSpec:
    index: int
    """In the whole model, of which a pipeline stage has only some layers."""
    mixer: AttentionSpec | ConvolutionSpec | RecurrentSpec | NoMixer
    """The part that mixes tokens."""
    mlp: MlpSpec

    @property
    def name(self) -> str:
        """What the names of its weights begin with."""
        return f"model.layers.{self.index}"

    @property
    def state_width(self) -> int:
        net = self.mixer
        return net.key_dim * net.value_width if isinstance(net, RecurrentSpec) else 0


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    context: int
    layers: tuple[LayerSpec, ...]
    last_layer: int
    """The index of the whole model's last layer."""
    epsilon: float = 0.0
    tied: bool = False
    """Whether the output head is the embedding table."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    output_norms: bool = False
    """Whether what each part adds to the residual is normed too."""
    layer_input_width: int = 0
    """Of the embedding that each layer has of its own."""
    picture_parts: int = 0
    """If it sees: a picture's rows replace the embeddings, and each further part of them is added
    after one of the first layers."""
    sees_ahead: bool = False
    """Whether a picture's tokens attend to all of it, and so must be computed in one step."""
    has_embedding: bool = True
    has_head: bool = True

    @property
    def cache_width(self) -> int:
        return sum(layer.mixer.cache_width for layer in self.layers)

    @property
    def state_width(self) -> int:
        return sum(layer.state_width for layer in self.layers)

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def only_attends(self) -> bool:
        """Whether no layer reads the tokens before one in any other way, as a state does."""
        return len(self.attentions) == len(self.layers)

    @property
    def has_experts(self) -> bool:
        return any(layer.mlp.experts for layer in self.layers)

    @property
    def expert_count(self) -> int:
        """In each layer that has any."""
        return next(layer.mlp.experts.count for layer in self.layers if layer.mlp.experts)

    def split_cache(self, cache: Pages) -> dict[int, Pages]:
        """From [blocks, block_size * cache_width] to each layer's columns, by its index."""
        block_size = cache.shape[1] // self.cache_width
        return self._split(cache, [block_size * layer.mixer.cache_width for layer in self.layers])

    def split_states(self, states: Pages) -> dict[int, Pages]:
        return self._split(states, [layer.state_width for layer in self.layers])

    def weight_rows(self, tokens: float) -> float:
        """How many weights a step of so many tokens reads, in rows of the hidden size."""
        return sum(layer.mixer.weight_rows + layer.mlp.weight_rows(tokens) for layer in self.layers)

    @property
    def attention_parity(self) -> int:
        """The context length at which a token's attention takes as many multiplications as its
        linear layers."""
        per_position = sum(2 * attention.query_width for attention in self.attentions)
        return int(self.hidden_size * self.weight_rows(1)) // max(per_position, 1)

    def _split(self, pages: Pages, widths: list[int]) -> dict[int, Pages]:
        ranges = zip(self.layers, pairwise(accumulate(widths, initial=0)), strict=True)
        return {layer.index: pages[:, start:end] for layer, (start, end) in ranges}
