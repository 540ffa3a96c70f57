"""What a model computes, layer by layer, with no weights."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from typedraft.decoding.errors import ModelError
from typedraft.engine.kernels.interface import Activation, Pages


class UnsupportedError(Exception):
    """The config asks for something that the decoder lacks, so transformers' code has to run it."""


def refusal(name: str, reason: str) -> ModelError:
    return ModelError(f"Cannot run {name!r}: {reason}.")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """In radians for each position. Each turns one pair of a head's first dimensions."""
    magnitude: float = 1.0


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
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    tiled: bool = False
    """Whether value head h reads key head h % key_heads, as GGUF files order them."""

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def cache_width(self) -> int:
        return self.channels + 2 * self.value_heads

    @property
    def weight_rows(self) -> int:
        return self.cache_width + 2 * self.value_width


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    chosen: int
    width: int
    renormalise: bool = True
    """Whether the chosen experts' weights are made to add up to 1."""

    def weight_rows(self, tokens: float) -> float:
        """Of the experts that so many tokens are expected to choose between them."""
        missed: float = (1 - self.chosen / self.count) ** tokens
        return 3 * self.width * self.count * (1 - missed)


@dataclass(frozen=True)
class MlpSpec:
    width: int
    """Of the MLP that every token passes. Beside experts it may be 0."""
    activation: Activation = "silu"
    experts: ExpertsSpec | None = None

    def weight_rows(self, tokens: float) -> float:
        return 3 * self.width + (self.experts.weight_rows(tokens) if self.experts else 0)


@dataclass(frozen=True)
class LayerSpec:
    index: int
    """In the whole model, of which a pipeline stage has only some layers."""
    mixer: AttentionSpec | ConvolutionSpec | DeltaNetSpec
    """The part that mixes tokens."""
    mlp: MlpSpec

    @property
    def name(self) -> str:
        """What the names of its weights begin with."""
        return f"model.layers.{self.index}"

    @property
    def state_width(self) -> int:
        net = self.mixer
        return net.key_dim * net.value_width if isinstance(net, DeltaNetSpec) else 0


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
